//! The types that an instruction names.

use crate::float::*;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// Also untyped bits and predicates.
    Unsigned,
    Signed,
    Float(Format),
}

#[derive(Clone, Copy, PartialEq)]
pub struct Type {
    pub kind: Kind,
    /// The width of one number.
    pub bits: u32,
    /// Whether two numbers are packed together, as in `f16x2`.
    pub is_pair: bool,
}

pub const U32: Type = Type { kind: Kind::Unsigned, bits: 32, is_pair: false };
pub const U64: Type = Type { bits: 64, ..U32 };
pub const SINGLE: Type = Type { kind: Kind::Float(F32), ..U32 };

/// As `std::array::from_fn`, which the compiler leaves as a call in the loops over lanes.
#[inline(always)]
pub fn array_of<T: Copy + Default, const N: usize>(item: impl Fn(usize) -> T) -> [T; N] {
    let mut items = [T::default(); N];
    for (index, place) in items.iter_mut().enumerate() {
        *place = item(index);
    }
    items
}

impl Type {
    pub fn parse(name: &str) -> Option<Self> {
        let (name, is_pair) = name.strip_suffix("x2").map_or((name, false), |name| (name, true));
        let (kind, bits) = match name {
            "pred" => (Kind::Unsigned, 1),
            "f64" => (Kind::Float(F64), 64),
            "f32" => (Kind::Float(F32), 32),
            "tf32" => (Kind::Float(TF32), 32),
            "f16" => (Kind::Float(F16), 16),
            "bf16" => (Kind::Float(BF16), 16),
            "e5m2" => (Kind::Float(E5M2), 8),
            "e4m3" => (Kind::Float(E4M3), 8),
            _ => {
                let bits = name
                    .strip_prefix(['b', 'u', 's'])?
                    .parse()
                    .ok()
                    .filter(|bits| [8, 16, 32, 64].contains(bits))?;
                (if name.starts_with('s') { Kind::Signed } else { Kind::Unsigned }, bits)
            }
        };
        (!is_pair || bits <= 32).then_some(Self { kind, bits, is_pair })
    }

    pub fn format(self) -> Option<Format> {
        if let Kind::Float(format) = self.kind { Some(format) } else { None }
    }

    /// In bytes.
    pub fn size(self) -> u64 {
        u64::from(self.bits.div_ceil(8)) << u32::from(self.is_pair)
    }

    #[inline(always)]
    pub fn mask(self) -> u64 {
        u64::MAX >> (64 - self.bits)
    }

    #[inline(always)]
    fn sign(self) -> u64 {
        u64::from(self.kind == Kind::Signed) << (self.bits - 1)
    }

    /// The value in all 64 bits.
    #[inline(always)]
    pub fn extend(self, value: u64) -> u64 {
        self.rank(value).wrapping_sub(self.sign())
    }

    /// An unsigned number that compares as the value does.
    #[inline(always)]
    pub fn rank(self, value: u64) -> u64 {
        value & self.mask() ^ self.sign()
    }

    #[inline(always)]
    pub fn value(self, bits: u64) -> i128 {
        i128::from(self.rank(bits)) - i128::from(self.sign())
    }

    pub fn saturate(self, value: i128) -> u64 {
        let least = -i128::from(self.sign());
        value.clamp(least, least + i128::from(self.mask())) as u64
    }

    /// Applies `function` to the number, or to each of a pair.
    #[inline(always)]
    pub fn each<const N: usize>(
        self,
        operands: [u64; N],
        function: impl Fn([u64; N]) -> u64,
    ) -> u64 {
        let mut result = function(operands);
        if self.is_pair {
            result = result & self.mask()
                | function(array_of(|index| operands[index] >> self.bits)) << self.bits;
        }
        result
    }
}
