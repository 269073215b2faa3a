//! Reads facts about kernels from a cubin, which NVIDIA's Sanitizer API does not report.
//!
//! NVIDIA does not publish the instruction encoding. The fields here were found by comparing `nvdisasm`'s
//! listings with their bytes, and `tests/cubin.rs` checks them for every architecture from Turing to Blackwell.

use std::ops::Range;

use object::elf::{STT_FUNC, STT_OBJECT};
use object::read::elf::{ElfFile64, ElfSymbol64};
use object::{LittleEndian, Object, ObjectSection, ObjectSymbol};
use rustc_hash::FxHashMap;

/// The flag of a symbol that is a kernel.
const IS_KERNEL: u8 = 0x10;
/// The flag of a symbol that is a `__managed__` variable.
const IS_MANAGED: u8 = 0x04;
/// The bank that holds `__constant__` variables.
const USER_BANK: u32 = 3;
/// The register that reads as zero, and discards what is written to it.
const NO_REGISTER: u32 = 0xff;

/// A module of machine code.
#[derive(Default)]
pub struct Cubin {
    /// Its `__device__` and `__constant__` variables.
    pub variables: Vec<Variable>,
    /// Its kernels, keyed by mangled name.
    pub kernels: FxHashMap<String, MachineCode>,
}

/// A variable of a module.
pub struct Variable {
    /// The mangled name.
    pub name: String,
    /// Its offsets in the constant bank, if it is `__constant__`.
    pub in_bank: Option<Range<u32>>,
}

/// What a kernel's instructions do, whether or not they ever run.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct MachineCode {
    /// The fixed offsets in the constant bank that the kernel reads. They are sorted, and without repeats.
    pub constant_reads: Vec<u32>,
    /// Whether it also reads constants at an offset that it computes.
    pub indexes_constants: bool,
    /// Whether it uses the result of an atomic operation, and so might be spinning on a flag.
    pub uses_atomic_results: bool,
    /// Whether it has a load or a store that is volatile, or that specifies a memory ordering.
    pub has_strong_accesses: bool,
    /// Whether it has a bulk copy or reduction (`cp.async.bulk`) that uses no tensor map.
    pub copies_in_bulk: bool,
    /// Whether it copies from global memory through a tensor map.
    pub loads_tensors: bool,
    /// Whether it stores or reduces into global memory through a tensor map.
    pub stores_tensors: bool,
}

impl Cubin {
    /// Returns `None` if `image` is not a cubin.
    pub fn read(image: &[u8]) -> Option<Self> {
        let file = ElfFile64::<LittleEndian>::parse(image).ok()?;
        let header = file.elf_header();
        // Version 8 of the format has moved the architecture up by a byte.
        let shift = if header.e_ident.abi_version >= 8 { 8 } else { 0 };
        let is_turing = header.e_flags.get(LittleEndian).0 >> shift & 0xff < 80;
        let section = |it: &ElfSymbol64<_>| file.section_by_index(it.section_index()?).ok();

        let (mut cubin, mut called) = (Self::default(), MachineCode::default());
        for symbol in file.symbols() {
            let Some((section, name)) = section(&symbol).zip(symbol.name().ok()) else { continue };
            let (raw, start) = (symbol.elf_symbol(), symbol.address() as u32);
            let (flags, place) = (raw.st_other.0, section.name().ok()?);
            if raw.st_type() == STT_FUNC && flags & IS_KERNEL != 0 {
                let code = cubin.kernels.entry(name.into()).or_default();
                code.add(section.data().ok()?, is_turing);
            } else if raw.st_type() == STT_FUNC && start == 0 {
                called.add(section.data().ok()?, is_turing);
            } else if raw.st_type() == STT_OBJECT && flags & IS_MANAGED == 0 && !is_literal(name) {
                let in_bank =
                    (place == ".nv.constant3").then(|| start..start + symbol.size() as u32);
                let is_variable = in_bank.is_some() || place.starts_with(".nv.global");
                cubin
                    .variables
                    .extend(is_variable.then(|| Variable { name: name.into(), in_bank }));
            }
        }
        // Any kernel may call a function that has a section of its own. Its constants are left out, as
        // claiming them for every kernel would give false reports.
        for code in cubin.kernels.values_mut() {
            code.uses_atomic_results |= called.uses_atomic_results;
            code.has_strong_accesses |= called.has_strong_accesses;
            code.copies_in_bulk |= called.copies_in_bulk;
            code.loads_tensors |= called.loads_tensors;
            code.stores_tensors |= called.stores_tensors;
        }
        Some(cubin)
    }
}

/// Whether the compiler has made this variable for a string, such as that of an assertion.
fn is_literal(name: &str) -> bool {
    name.contains("$str") || name.contains("__unnamed_")
}

impl MachineCode {
    fn add(&mut self, text: &[u8], is_turing: bool) {
        for &bytes in text.as_chunks::<16>().0 {
            let instruction = u128::from_le_bytes(bytes);
            let field = |first: u32, width: u32| (instruction >> first) as u32 & !(!0 << width);
            // The form says which of the operands, if any, is a constant.
            let (operation, form) = (field(0, 9), field(9, 3));
            let reads_constant = field(54, 5) == USER_BANK && [3, 5].contains(&form);
            match operation {
                // `LDC` and `LDCU`, with and without a register, and then arithmetic and conversions.
                0x182 | 0x1ac if reads_constant && field(24, 8) != NO_REGISTER => {
                    self.indexes_constants = true
                }
                0x1ac if reads_constant => self.constant_reads.push(field(37, 16)),
                0x182 | ..=0x113 if reads_constant => self.constant_reads.push(field(38, 16)),
                // `LD`, `LDG`, `ST` and `STG`, with the scope of the GPU or the system.
                0x180 | 0x181 | 0x185 | 0x186 => {
                    let scopes = if is_turing { [10, 11] } else { [7, 10] };
                    self.has_strong_accesses |= scopes.contains(&field(77, 4));
                }
                // `ATOM` and `ATOMG`, for integers, as compare-and-swap, and for floats.
                0x18a | 0x1a8 | 0x18b | 0x1a9 | 0x1a2 | 0x1a3 => {
                    self.uses_atomic_results |= field(16, 8) != NO_REGISTER;
                }
                // `UBLKCP` and `UBLKRED`.
                0x1ba | 0x1bb => self.copies_in_bulk = true,
                // `UTMALDG`, and then `UTMASTG` and `UTMAREDG`.
                0x1b4 => self.loads_tensors = true,
                0x1b5 | 0x1b6 => self.stores_tensors = true,
                _ => {}
            }
        }
        self.constant_reads.sort_unstable();
        self.constant_reads.dedup();
    }
}
