//! The addresses of functions, and the variables whose first values hold addresses.

use curail_ptx::link::{Code, Item};
use curail_ptx::tree::Definition;

/// The addresses of functions begin here, where the host has none.
const FUNCTIONS: u64 = 0xf4 << 56;

pub(crate) fn function_address(item: Item) -> Option<u64> {
    let Definition::Function(index) = item.definition else { return None };
    Some(FUNCTIONS | (item.file as u64) << 32 | (index as u64) << 4)
}

/// The first bytes of a variable's first value. It may hold the addresses of other variables.
pub fn initial_bytes<E>(
    code: &Code,
    item: Item,
    mut address_of: impl FnMut(Item) -> Result<u64, E>,
) -> Result<Vec<u8>, E> {
    let Some(variable) = code.variable(item) else { return Ok(Vec::new()) };
    let mut bytes = variable.initial.clone();
    for relocation in &variable.relocations {
        // A table of virtual functions may name one that no file defines.
        let address = match code.resolve(item.file, &relocation.symbol) {
            Some(target) => function_address(target).map_or_else(|| address_of(target), Ok)?,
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
