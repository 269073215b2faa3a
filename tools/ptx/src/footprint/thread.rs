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
    /// The roots of the accesses that it is sure to make, at addresses that are not known.
    pub(crate) unlocated: RootsByAccess,
    /// Those of the accesses that it makes or not, depending on what it has loaded.
    pub(crate) conditional: RootsByAccess,
    /// Those of the other writes that it may make, as in a later round of a loop.
    pub(crate) maybe_written: Roots,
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
    /// Notes instructions that the thread may or may not run.
    fn pass_over(&mut self, instructions: &[Instruction]) {
        self.is_partial |= instructions.iter().any(Instruction::may_touch_memory);
        accesses(instructions).for_each(|it| self.conditional[it.access as usize] |= it.roots);
    }

    /// Notes an access that the thread is sure to make, at an address that is not known.
    fn add_unlocated(&mut self, made: &MemoryAccess) {
        self.is_partial = true;
        match made.roots.count_ones() {
            _ if made.polls => {}
            1 => self.unlocated[made.access as usize] |= made.roots,
            // It chooses between pointers, as a kernel with two alternating buffers does.
            _ if made.access != Access::Read => self.maybe_written |= made.roots,
            _ => {}
        }
    }

    /// Notes the later rounds of a loop. The first ones have shown what it reads.
    fn pass_over_rounds(&mut self, body: &[Instruction]) {
        self.is_partial |= body.iter().any(Instruction::may_touch_memory);
        let writes = accesses(body).filter(|it| it.access != Access::Read);
        writes.for_each(|write| self.maybe_written |= write.roots);
    }

    /// Gives the thread up, when `rest` is all that it may still run.
    fn cut_short(mut self, rest: &[Instruction]) -> Self {
        self.pass_over(rest);
        Self { is_partial: true, ..self }
    }
}

/// A wait for a flag is left out, since others are meant to write the flag meanwhile.
fn accesses(instructions: &[Instruction]) -> impl Iterator<Item = &MemoryAccess> {
    instructions.iter().filter_map(|instruction| match &instruction.action {
        Action::Access(access) if !access.polls => Some(access),
        _ => None,
    })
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
                    Some(_) => path.pass_over_rounds(skipped),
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
                    None if runs.is_some() => path.add_unlocated(access),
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
