//! Follows one thread of a launch.

use super::program::*;
use crate::Shape;

/// A loop is followed for this many rounds, and then passed over.
const ROUNDS: u8 = 2;
/// This bounds the time that nested loops can take.
const MOST_STEPS: usize = 4096;

/// An instruction, and how often the thread had been there before.
pub(crate) type Visit = (usize, u8);

/// A set of roots for each kind of [`Access`].
pub(crate) type RootsByAccess = [Roots; Access::ALL.len()];

/// What a thread is sure to do.
#[derive(Default)]
pub(crate) struct Path {
    pub(crate) accesses: Vec<LocatedAccess>,
    /// For each comparison that it has made, the first operand less the second.
    pub(crate) margins: Vec<i128>,
    /// Whether it may also touch other memory.
    pub(crate) is_partial: bool,
    /// The roots of the accesses that it may also make.
    pub(crate) unlocated: RootsByAccess,
    /// Whether it came to wait for something in memory. It is not followed past that.
    pub(crate) polls: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct LocatedAccess {
    pub(crate) visit: Visit,
    pub(crate) address: u64,
    pub(crate) size: u64,
    /// How many comparisons came before it.
    pub(crate) comparisons: usize,
}

impl Path {
    /// Notes instructions that the thread may run, but that are not followed.
    fn pass_over(&mut self, instructions: &[Instruction]) {
        for instruction in instructions {
            self.is_partial |= instruction.may_touch_memory();
            // A flag is meant to be written by others meanwhile.
            if let Action::Access(access @ MemoryAccess { polls: false, .. }) = &instruction.action
            {
                self.unlocated[access.access as usize] |= access.roots;
            }
        }
    }

    /// Gives the thread up, when `rest` is all that it may still run.
    fn cut_short(mut self, rest: &[Instruction]) -> Self {
        self.pass_over(rest);
        Self { is_partial: true, ..self }
    }
}

#[derive(Clone)]
pub(crate) struct Thread<'a> {
    pub(crate) positions: [[u32; 3]; 4],
    pub(crate) arguments: Arguments<'a>,
    pub(crate) registers: Vec<Option<u64>>,
}

/// Follows the thread whose index in the whole grid is `x` and `y`.
pub(crate) fn follow(
    program: &Program,
    shape: Shape,
    arguments: Arguments,
    [x, y]: [u64; 2],
) -> Path {
    let [width, height, _] = shape.block.map(u64::from);
    let in_block = [x % width, y % height, 0].map(|index| index as u32);
    let block = [x / width, y / height, 0].map(|index| index as u32);
    let positions = [in_block, shape.block, block, shape.grid];
    let mut thread = Thread { positions, arguments, registers: vec![None; program.registers] };
    let (mut path, mut visits, mut next) =
        (Path::default(), vec![0u8; program.instructions.len()], 0);
    for _ in 0..MOST_STEPS {
        let at = next;
        let Some(instruction) = program.instructions.get(at) else { return path };
        let (visit, runs) = ((at, visits[at]), thread.read(instruction.guard).map(|on| on != 0));
        (next, visits[at]) = (at + 1, visits[at].saturating_add(1));
        if runs == Some(false) {
            continue;
        }
        let mut result = None;
        match instruction.action {
            Action::Jump(target) if runs.is_some() && (target > at || visit.1 + 1 < ROUNDS) => {
                next = target;
            }
            // The thread may or may not run the instructions around this jump.
            Action::Jump(_) => {
                let region = program.region_around(at);
                next = region.end;
                let skipped = &program.instructions[region.clone()];
                if skipped.iter().any(|skipped| matches!(skipped.action, Action::Return)) {
                    return path.cut_short(&program.instructions[region.start..]);
                }
                skipped
                    .iter()
                    .flat_map(|it| &it.targets)
                    .for_each(|&at| thread.registers[at] = None);
                match runs {
                    None => path.pass_over(skipped),
                    // The loop's first rounds have shown which of its accesses this thread makes.
                    Some(_) => path.is_partial |= skipped.iter().any(Instruction::may_touch_memory),
                }
            }
            Action::Return if runs.is_some() => return path,
            Action::Return => return path.cut_short(&program.instructions[next..]),
            Action::LoadParameter(integer, address) if runs.is_some() => {
                thread.load_parameter(integer, address, &instruction.targets);
                continue;
            }
            Action::Compute(operator, integer, sources) if runs.is_some() => {
                let values = sources.map(|source| thread.read(source));
                if let (Operator::Compare(_), [Some(a), Some(b), _]) = (operator, values) {
                    path.margins.push(integer.value(a) - integer.value(b));
                }
                result = compute(operator, integer, values);
            }
            Action::Access(ref access) => {
                let (address, comparisons) = (thread.locate(access.address), path.margins.len());
                match runs.and(address).zip(thread.read(access.size)) {
                    None => path.pass_over(std::slice::from_ref(instruction)),
                    Some(_) if access.polls => return Path { polls: true, ..path },
                    Some((_, 0)) => {}
                    Some((address, size)) => {
                        path.accesses.push(LocatedAccess { visit, address, size, comparisons })
                    }
                }
            }
            Action::Opaque => path.is_partial = true,
            _ => {}
        }
        instruction.targets.iter().for_each(|&target| thread.registers[target] = result);
    }
    path.cut_short(program.instructions.get(next..).unwrap_or_default())
}

impl Thread<'_> {
    pub(crate) fn read(&self, operand: Operand) -> Option<u64> {
        match operand {
            Operand::Register(register) => self.registers[register],
            Operand::Not(register) => self.registers[register].map(|value| u64::from(value == 0)),
            Operand::Number(number) => Some(number),
            Operand::Position(which, axis) => Some(self.positions[which][axis].into()),
            Operand::Variable(index, offset) => {
                Some(self.arguments.variables.get(index).copied()??.wrapping_add(offset))
            }
            Operand::Unknown => None,
        }
    }

    fn locate(&self, address: Address) -> Option<u64> {
        Some(self.read(address.base)?.wrapping_add(address.offset))
    }

    pub(crate) fn load_parameter(&mut self, integer: Integer, address: Address, targets: &[usize]) {
        let start = self.locate(address).and_then(|address| address.checked_sub(PARAMETER_BASE));
        let bytes = start.and_then(|start| self.arguments.parameters.get(start as usize..));
        let mut elements = bytes.unwrap_or_default().chunks_exact(integer.bits as usize / 8);
        for &target in targets {
            let raw = |bytes: &[u8]| bytes.iter().rfold(0, |raw, &byte| raw << 8 | u64::from(byte));
            self.registers[target] = elements.next().map(|bytes| integer.value(raw(bytes)) as u64);
        }
    }
}

pub(crate) fn compute(
    operator: Operator,
    integer: Integer,
    [a, b, c]: [Option<u64>; 3],
) -> Option<u64> {
    if operator == Operator::Select {
        return if c? != 0 { a } else { b };
    }
    let (x, y) = (integer.value(a?), integer.value(b?));
    let shift = (b? as u32).min(integer.bits);
    let value = match operator {
        Operator::Move | Operator::Select => x,
        Operator::Convert(to) => return Some(to.value(x as u64) as u64),
        Operator::Compare(when) => return Some(when[(x.cmp(&y) as i8 + 1) as usize].into()),
        Operator::MultiplyWide => return Some((x.wrapping_mul(y) as u64).wrapping_add(c?)),
        Operator::MultiplyLow => x.wrapping_mul(y).wrapping_add(c?.into()),
        Operator::MultiplyHigh => (x.wrapping_mul(y) >> integer.bits).wrapping_add(c?.into()),
        Operator::Add => x + y,
        Operator::Subtract => x - y,
        Operator::Divide => x.checked_div(y)?,
        Operator::Remainder => x.checked_rem(y)?,
        Operator::Minimum => x.min(y),
        Operator::Maximum => x.max(y),
        Operator::And => x & y,
        Operator::Or => x | y,
        Operator::Xor => x ^ y,
        Operator::ShiftLeft => x << shift,
        Operator::ShiftRight => x >> shift,
    };
    Some(integer.value(value as u64) as u64)
}
