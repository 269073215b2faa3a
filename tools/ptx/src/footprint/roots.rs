//! Traces each access back to the parameters and variables that its address is computed from.
//!
//! The address in `a[index[i]]` cannot be worked out before the kernel runs. It still shows that the
//! kernel reads somewhere behind the pointer `a`, and does not write there.

use super::program::*;

/// The bit for the address of the parameters themselves, through which any of them can be reached.
const PARAMETERS: Roots = 1 << (Roots::BITS - 1);

impl Program {
    /// Fills in the roots of each access, the roots that escape, and the textures.
    pub(super) fn trace_roots(&mut self) {
        let mut tracer = Tracer {
            roots: Vec::new(),
            constants: constants(self),
            by_register: vec![0; self.registers],
        };
        // A loop carries values to instructions that come before it, so this repeats until none is new.
        while self.instructions.iter().fold(false, |is_new, it| tracer.propagate(it) | is_new) {}
        let mut textures = Vec::new();
        for Instruction { action, leaks, .. } in &mut self.instructions {
            self.escaped = leaks.iter().fold(self.escaped, |all, &leak| all | tracer.of(leak));
            match action {
                Action::Access(access) => {
                    access.roots = tracer.of(access.address.base);
                    self.escaped |= access.roots & PARAMETERS;
                }
                &mut Action::Texture { handle, is_surface, writes } => {
                    textures.push((tracer.of(handle), is_surface, writes));
                }
                &mut Action::LoadParameter(_, address) if tracer.offset_of(address).is_none() => {
                    self.escaped |= PARAMETERS;
                }
                _ => {}
            }
        }
        self.roots = tracer.roots;
        for (handles, is_surface, writes) in textures {
            let words = self.each_root(handles).filter_map(|root| match root {
                Root::Word(word) => Some(TextureUse { word, is_surface, writes }),
                Root::Variable(_) => None,
            });
            self.textures.extend(Vec::from_iter(words));
        }
        self.textures.sort_unstable();
        self.textures.dedup();
    }

    pub(super) fn each_root(&self, roots: Roots) -> impl Iterator<Item = Root> {
        let all = self.roots.iter().enumerate();
        all.filter(move |(bit, _)| roots >> bit & 1 == 1).map(|(_, &root)| root)
    }

    /// The roots that the kernel may use in any way, other than those that are `understood`.
    pub(super) fn escaped_roots(&self, understood: Roots) -> Vec<Root> {
        let mut escaped = Vec::from_iter(self.each_root(self.escaped & !understood));
        if self.escaped & PARAMETERS != 0 {
            let words = 0..self.parameters.last().map_or(0, |last| last.end / 8);
            escaped.extend(words.map(Root::Word).filter(|word| !self.roots.contains(word)));
        }
        escaped
    }
}

/// The value of each register that is set only once, to a constant or to the sum of two.
fn constants(program: &Program) -> Vec<Option<u64>> {
    let mut writes = vec![0_usize; program.registers];
    program.instructions.iter().flat_map(|it| &it.targets).for_each(|&target| writes[target] += 1);
    let mut values = vec![None; program.registers];
    for Instruction { targets, action, .. } in &program.instructions {
        if let (&Action::Compute(Operator::Move | Operator::Add, _, [a, b, _]), &[target]) =
            (action, &targets[..])
            && writes[target] == 1
        {
            let addends = constant(&values, a).zip(constant(&values, b));
            values[target] = addends.map(|(a, b)| a.wrapping_add(b));
        }
    }
    values
}

fn constant(constants: &[Option<u64>], operand: Operand) -> Option<u64> {
    match operand {
        Operand::Number(number) => Some(number),
        Operand::Register(register) => constants[register],
        _ => None,
    }
}

struct Tracer {
    roots: Vec<Root>,
    constants: Vec<Option<u64>>,
    by_register: Vec<Roots>,
}

impl Tracer {
    /// Gives an instruction's results the roots of its sources, and says whether any was new to them.
    fn propagate(&mut self, instruction: &Instruction) -> bool {
        let mut is_new = false;
        for (index, &target) in instruction.targets.iter().enumerate() {
            let roots = match instruction.action {
                Action::Compute(operator, _, sources) => {
                    addends(operator).iter().fold(0, |all, &at| all | self.of(sources[at]))
                }
                Action::LoadParameter(integer, address) => {
                    let size = integer.bits as usize / 8;
                    // A load of less than a word is of a number, and the rest may be padding.
                    let is_wide = size * instruction.targets.len() >= 8;
                    let offset = self.offset_of(address).filter(|_| is_wide);
                    offset.map_or(0, |offset| self.bit(Root::Word((offset + index * size) / 8)))
                }
                _ => 0,
            };
            is_new |= roots & !self.by_register[target] != 0;
            self.by_register[target] |= roots;
        }
        is_new
    }

    /// Where in the block of parameters `address` is, if that is the same for every thread.
    fn offset_of(&self, address: Address) -> Option<usize> {
        let address = constant(&self.constants, address.base)?.wrapping_add(address.offset);
        Some(u32::try_from(address.checked_sub(PARAMETER_BASE)?).ok()? as usize)
    }

    fn of(&mut self, operand: Operand) -> Roots {
        match operand {
            Operand::Register(register) => self.by_register[register],
            Operand::Variable(index, _) => self.bit(Root::Variable(index)),
            Operand::Number(number) if number >> 32 == PARAMETER_BASE >> 32 => PARAMETERS,
            _ => 0,
        }
    }

    /// When the bits run out, a root counts as one that may be used in any way.
    fn bit(&mut self, root: Root) -> Roots {
        let has_room = self.roots.len() < PARAMETERS.ilog2() as usize;
        match self.roots.iter().position(|&known| known == root) {
            Some(bit) => 1 << bit,
            None if has_room => {
                self.roots.push(root);
                1 << (self.roots.len() - 1)
            }
            None => PARAMETERS,
        }
    }
}

/// The operands that can be a pointer, if the result is one into the same memory.
fn addends(operator: Operator) -> &'static [usize] {
    use Operator::*;
    match operator {
        Move | Subtract => &[0],
        Add | Minimum | Maximum | And | Or | Select => &[0, 1],
        MultiplyLow | MultiplyWide => &[2],
        _ => &[],
    }
}
