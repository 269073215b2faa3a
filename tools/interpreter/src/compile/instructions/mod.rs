//! What each instruction does. The modules follow the chapters of NVIDIA's manual of PTX.

mod asynchronous;
mod atomic;
mod bits;
mod cluster;
mod compare;
mod control;
mod convert;
mod float;
mod integer;
mod movement;
mod printf;
mod special;
mod system_calls;
mod texture;
mod video;
mod warp;

use super::decoder::Decoder;

pub fn compile(decoder: &mut Decoder) -> Option<()> {
    let is_float = decoder.last_type().is_some_and(|found| found.format().is_some());
    match decoder.name {
        "add" | "sub" | "mul" | "mad" | "div" | "abs" | "neg" | "min" | "max" if is_float => {
            float::compile(decoder)
        }
        "fma" | "rcp" | "sqrt" | "rsqrt" | "sin" | "cos" | "lg2" | "ex2" | "tanh" | "testp"
        | "copysign" => float::compile(decoder),
        "add" | "sub" | "mul" | "mad" | "div" | "abs" | "neg" | "min" | "max" | "rem" | "addc"
        | "subc" | "madc" | "mul24" | "mad24" | "sad" | "dp2a" | "dp4a" => {
            integer::compile(decoder)
        }
        "and" | "or" | "xor" | "not" | "cnot" | "lop3" | "shl" | "shr" | "shf" | "popc" | "clz"
        | "bfind" | "fns" | "brev" | "bfe" | "bfi" | "bmsk" | "szext" | "prmt" => {
            bits::compile(decoder)
        }
        "set" | "setp" | "selp" | "slct" => compare::compile(decoder),
        "cvt" => convert::compile(decoder),
        "mov" | "ld" | "ldu" | "st" | "cvta" | "isspacep" | "createpolicy" | "membar" | "fence" => {
            movement::compile(decoder)
        }
        "atom" | "red" => atomic::compile(decoder),
        "mapa" | "getctarank" => cluster::address(decoder),
        "cp" => asynchronous::copy(decoder),
        "mbarrier" => asynchronous::barrier(decoder),
        "shfl" | "vote" | "match" | "redux" | "elect" | "activemask" => warp::compile(decoder),
        "bra" | "brx" | "call" | "ret" | "exit" | "trap" | "brkpt" | "bar" | "barrier"
        | "nanosleep" => control::compile(decoder),
        "tex" | "tld4" | "txq" | "suld" | "sust" | "suq" => texture::compile(decoder),
        // A kernel here starts only when the one before it has ended, and there are no caches or counters.
        "prefetch" | "prefetchu" | "applypriority" | "discard" | "griddepcontrol" | "pmevent"
        | "setmaxnreg" => {
            decoder.ignore_all();
            Some(())
        }
        _ => video::compile(decoder),
    }
}
