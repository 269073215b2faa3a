//! Joins the files of a module, of which a program that was built with `-rdc=true` has several.

use crate::tree::{Definition, Function, Module, Variable};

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

impl Code {
    /// The first definition of `name` in any file.
    pub fn find(&self, name: &str) -> Option<Item> {
        (0..self.files.len()).find_map(|file| self.find_in(file, name))
    }

    /// The first kernel with this name in any file.
    pub fn kernel(&self, name: &str) -> Option<Item> {
        let mut all = (0..self.files.len()).filter_map(|file| self.find_in(file, name));
        all.find(|&item| self.function(item).is_some_and(|function| function.is_kernel))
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
}
