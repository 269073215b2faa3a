//! Joins the files of a module, of which a program that was built with `-rdc=true` has several.

use curail_ptx::tree::{Definition, Function, Module, Variable};

/// The addresses of functions begin here, where the host has none.
const FUNCTIONS: u64 = 0xf4 << 56;

/// All the PTX of a module.
pub struct Code {
    /// The PTX of each source file.
    pub files: Vec<Module>,
}

/// A function or a variable of some [`Code`].
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Item {
    /// An index into the files.
    pub file: usize,
    /// Which of that file's definitions it is.
    pub definition: Definition,
}

impl Item {
    pub(crate) fn function_address(self) -> Option<u64> {
        let Definition::Function(index) = self.definition else { return None };
        Some(FUNCTIONS | (self.file as u64) << 32 | (index as u64) << 4)
    }
}

impl Code {
    /// The first definition of `name` in any file.
    pub fn find(&self, name: &str) -> Option<Item> {
        (0..self.files.len()).find_map(|file| self.find_in(file, name))
    }

    fn find_in(&self, file: usize, name: &str) -> Option<Item> {
        self.files[file].definitions.get(name).map(|&definition| Item { file, definition })
    }

    /// What `name` means in a file. Several files may define a template's variable, and all mean the first.
    pub fn resolve(&self, file: usize, name: &str) -> Option<Item> {
        let is_visible =
            |item: &Item| self.variable(*item).is_some_and(|variable| variable.is_visible);
        let own = self.find_in(file, name);
        let all = || (0..self.files.len()).filter_map(|file| self.find_in(file, name));
        own.filter(|own| !is_visible(own))
            .or_else(|| all().find(is_visible))
            .or_else(|| all().next())
    }

    /// The item, if it is a function.
    pub fn function(&self, item: Item) -> Option<&Function> {
        let Definition::Function(index) = item.definition else { return None };
        Some(&self.files[item.file].functions[index])
    }

    /// The item, if it is a variable.
    pub fn variable(&self, item: Item) -> Option<&Variable> {
        let Definition::Variable(index) = item.definition else { return None };
        Some(&self.files[item.file].variables[index])
    }

    /// All the functions, kernels included.
    pub fn functions(&self) -> impl Iterator<Item = (Item, &Function)> {
        self.files.iter().enumerate().flat_map(|(file, module)| {
            let item = move |index| Item { file, definition: Definition::Function(index) };
            (0..).map(item).zip(&module.functions)
        })
    }

    /// The first bytes of a variable's first value. It may hold the addresses of other variables.
    pub fn initial_bytes<E>(
        &self,
        item: Item,
        mut address_of: impl FnMut(Item) -> Result<u64, E>,
    ) -> Result<Vec<u8>, E> {
        let Some(variable) = self.variable(item) else { return Ok(Vec::new()) };
        let mut bytes = variable.initial.clone();
        for relocation in &variable.relocations {
            // A table of virtual functions may name one that no file defines.
            let address = match self.resolve(item.file, &relocation.symbol) {
                Some(target) => target.function_address().map_or_else(|| address_of(target), Ok)?,
                None => 0,
            };
            let value = address.wrapping_add(relocation.addend) >> relocation.shift;
            bytes[relocation.bytes.clone()]
                .iter_mut()
                .zip(value.to_le_bytes())
                .for_each(|(byte, new)| *byte = new);
        }
        Ok(bytes)
    }
}
