//! Compiles a kernel's tree to operations.

mod decoder;
mod instructions;
mod layout;
mod types;

use curail_ptx::Error;

use self::decoder::Decoder;
use self::layout::{Builder, Scope};
use crate::fault::FaultKind;
use crate::run::program::{Action, Operation, Program, Routine, Site};
use curail_ptx::link::{Code, Item};

/// Instructions of these families are left out on purpose.
const TENSOR_FAMILIES: [&str; 9] =
    ["mma", "wmma", "wgmma", "tcgen05", "ldmatrix", "stmatrix", "movmatrix", "tensormap", "tensor"];

impl Program {
    /// Compiles a kernel of `code`, and every function that it may call.
    ///
    /// An instruction that the interpreter lacks is no error here. It faults the thread that reaches it.
    pub fn compile(code: &Code, kernel: Item) -> Result<Self, Error> {
        let mut builder = Builder::new(code);
        builder.program.kernel = compile_function(&mut builder, kernel)?;
        while let Some((address, function)) = builder.next_function() {
            let routine = compile_function(&mut builder, function)?;
            builder.program.routines.insert(address, routine);
        }
        Ok(builder.program)
    }
}

fn compile_function(builder: &mut Builder, item: Item) -> Result<Routine, Error> {
    let function = builder.code.function(item).expect("only functions are queued");
    let body = builder.code.files[item.file].body(function)?;
    let mut scope = Scope::new(builder, item.file, function, &body);
    let (mut starts, mut site) = (Vec::new(), Site { file: item.file, line: 0, source: None });
    for (index, instruction) in body.instructions.iter().enumerate() {
        let start = builder.program.operations.len();
        starts.push(start);
        let decoder = &mut Decoder::new(builder, &mut scope, index, instruction);
        if decoder.guard().and_then(|()| instructions::compile(decoder)).is_none()
            || !decoder.is_finished()
        {
            let what = decoder.problem.take().unwrap_or_else(|| lack_of(&instruction.opcode));
            decoder.builder.program.operations.truncate(start);
            decoder.effect(move |threads| {
                Err(threads.fault(threads.first_lane(), FaultKind::IllegalInstruction, &what))
            });
        }
        site = Site { line: instruction.line, source: instruction.source, ..site };
        builder.program.sites.resize(builder.program.operations.len(), site);
    }
    let Program { operations, sites, .. } = &mut builder.program;
    starts.push(operations.len());
    operations.push(Operation { guard: None, action: Action::Return });
    sites.push(site);
    for operation in &mut operations[scope.routine.entry..] {
        match &mut operation.action {
            Action::Jump(target) => *target = starts[*target],
            Action::JumpByIndex { targets, .. } => {
                targets.iter_mut().for_each(|target| *target = starts[*target])
            }
            _ => {}
        }
    }
    Ok(scope.routine)
}

fn lack_of(opcode: &str) -> String {
    let kind = match opcode.split('.').any(|word| TENSOR_FAMILIES.contains(&word)) {
        true => "the simulator has no tensor-core or tensor-map instructions",
        false => "the simulator does not have this instruction, or this form of it",
    };
    format!("reaches `{opcode}`, and {kind}")
}
