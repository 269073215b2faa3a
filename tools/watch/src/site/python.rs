//! Finds the lines of Python that a thread is running.
//!
//! Frameworks let go of the interpreter's lock before they call the driver, and to take it back could
//! deadlock. But a thread's own frames cannot change while it is in a call. So this reads them in
//! place, as sampling profilers do, and calls only functions that neither allocate nor count references.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::{LazyLock, Mutex};

use curail_protocol::StackFrame;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::process::lock;

type Object = *const c_void;

const DEEPEST: usize = 256;
const MOST_FILES: usize = 1 << 14;
/// A file with one of these in its path is not the user's.
const LIBRARY_PATHS: [&str; 6] =
    ["-packages/", "/lib/python3", "/lib64/python3", "<frozen", "<shim", "/torchinductor_"];

static INTERPRETER: LazyLock<Option<Interpreter>> = LazyLock::new(Interpreter::find);
/// Whether each code object is the user's, by its address and that of its file's name.
static IS_USERS: LazyLock<Mutex<FxHashMap<[usize; 2], bool>>> = LazyLock::new(Mutex::default);

/// Where one version of CPython keeps things, in bytes.
struct Layout {
    /// The pointers to follow from the thread's state to its innermost frame.
    to_frame: &'static [usize],
    previous: usize,
    code: usize,
    /// The frame's place in its code: an index before version 3.11, and then a pointer.
    instruction: usize,
    /// In a code object. The function's name follows it.
    file: usize,
}

impl Layout {
    fn new(to_frame: &'static [usize], in_frame: [usize; 3], file: usize) -> Self {
        let [previous, code, instruction] = in_frame;
        Self { to_frame, previous, code, instruction, file }
    }
}

struct Interpreter {
    layout: Layout,
    code_type: Object,
    own_state: unsafe extern "C" fn() -> Object,
    length: unsafe extern "C" fn(Object) -> isize,
    character: unsafe extern "C" fn(Object, isize) -> u32,
    /// Version 3.11 exports no such function for a frame.
    line_of_frame: Option<unsafe extern "C" fn(Object) -> c_int>,
    line_of_offset: unsafe extern "C" fn(Object, c_int) -> c_int,
}

/// A frame of this thread's. It must not be kept past the call that the thread is in.
#[derive(Clone, Copy)]
struct PythonFrame {
    python: &'static Interpreter,
    frame: Object,
    code: Object,
}

/// This thread's frames from its innermost one to the first that is the user's. If none is the user's,
/// it has only the innermost.
pub struct PythonStack(SmallVec<[PythonFrame; 16]>);

pub fn is_loaded() -> bool {
    INTERPRETER.is_some()
}

/// The thread's frames, innermost first.
fn frames() -> Option<impl Iterator<Item = PythonFrame>> {
    let python = INTERPRETER.as_ref()?;
    let layout = &python.layout;
    // SAFETY: the state is this thread's, and has the layout of its version.
    let innermost = unsafe {
        let state = Some((python.own_state)()).filter(|state| !state.is_null());
        layout.to_frame.iter().try_fold(state?, |from, &offset| follow(from, offset))
    };
    // SAFETY: as above, for each of its frames.
    let frames =
        std::iter::successors(innermost, |&frame| unsafe { follow(frame, layout.previous) });
    Some(frames.take(DEEPEST).filter_map(move |frame| {
        // SAFETY: as above. From 3.14 the low bits of the pointer are flags, and an object's type
        // follows its count of references.
        unsafe {
            let code = follow(frame, layout.code)?.map_addr(|address| address & !7);
            (!code.is_null() && follow(code, 8)? == python.code_type).then_some(PythonFrame {
                python,
                frame,
                code,
            })
        }
    }))
}

impl PythonStack {
    pub fn here() -> Option<Self> {
        let (frames, mut known, mut stack) = (frames()?, lock(&IS_USERS), SmallVec::new());
        if known.len() > MOST_FILES {
            known.clear();
        }
        for frame in frames {
            stack.push(frame);
            let is_users = || {
                let file = frame.text(0);
                !LIBRARY_PATHS.iter().any(|part| file.contains(part))
            };
            if *known.entry([frame.code.addr(), frame.name(0).addr()]).or_insert_with(is_users) {
                return Some(Self(stack));
            }
        }
        stack.truncate(1);
        (!stack.is_empty()).then_some(Self(stack))
    }

    /// What tells it from other stacks. No native stack begins with zero.
    pub fn key(&self) -> SmallVec<[u64; 64]> {
        let frames = self.0.iter().flat_map(|frame| {
            [frame.code as u64, frame.name(0) as u64, frame.instruction().into()]
        });
        std::iter::once(0).chain(frames).collect()
    }

    pub fn describe(&self) -> Vec<StackFrame> {
        let describe = |frame: &PythonFrame| {
            let (file, line, function) = (frame.text(0), frame.line(), frame.text(1));
            StackFrame::Python { file, line, function }
        };
        // Python 3.12 puts a frame of its own wherever C calls Python.
        self.0.iter().filter(|frame| frame.text(0) != "<shim>").map(describe).collect()
    }
}

impl PythonFrame {
    /// It tells the places in one function apart, and is far quicker to find than the line.
    fn instruction(self) -> u32 {
        // SAFETY: the frame is live, and has the layout of its version.
        unsafe { self.frame.byte_add(self.python.layout.instruction).cast::<u32>().read() }
    }

    fn line(self) -> u32 {
        const FIRST_INSTRUCTION: usize = 184;
        // SAFETY: the frame is live, and those are the offsets of version 3.11.
        let line = unsafe {
            match self.python.line_of_frame {
                Some(line_of) => line_of(self.frame),
                None => {
                    let at = follow(self.frame, self.python.layout.instruction)
                        .map_or(0, <*const _>::addr);
                    (self.python.line_of_offset)(
                        self.code,
                        at.wrapping_sub(self.code.addr() + FIRST_INSTRUCTION) as c_int,
                    )
                }
            }
        };
        line.max(0) as u32
    }

    /// The file's name is the first, and the function's the second.
    fn name(self, index: usize) -> Object {
        // SAFETY: the code object is live, and has the layout of its version.
        unsafe { follow(self.code, self.python.layout.file + 8 * index) }.unwrap_or_default()
    }

    fn text(self, index: usize) -> String {
        let (python, name) = (self.python, self.name(index));
        // SAFETY: a code object's names are strings, and each index is within this one.
        let codes = unsafe { (0..(python.length)(name)).map(|at| (python.character)(name, at)) };
        codes.map(|code| char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER)).collect()
    }
}

impl Interpreter {
    fn find() -> Option<Self> {
        // SAFETY: each type is the one that Python's headers give, and the version is a C string.
        unsafe {
            let version = symbol::<unsafe extern "C" fn() -> *const c_char>(c"Py_GetVersion")?;
            let version = CStr::from_ptr(version()).to_str().ok()?;
            let minor = version.strip_prefix("3.")?.split('.').next()?.parse().ok()?;
            let layout = match minor {
                _ if version.contains("free-threading") => return None,
                8 | 9 => Layout::new(&[24], [24, 32, 104], 104),
                10 => Layout::new(&[24], [24, 32, 96], 104),
                11 => Layout::new(&[56, 8], [48, 32, 56], 112),
                12 => Layout::new(&[56, 0], [8, 0, 56], 112),
                13 | 14 => Layout::new(&[72], [8, 0, 56], 112),
                _ => return None,
            };
            Some(Self {
                layout,
                code_type: symbol(c"PyCode_Type")?,
                own_state: symbol(c"PyGILState_GetThisThreadState")?,
                length: symbol(c"PyUnicode_GetLength")?,
                character: symbol(c"PyUnicode_ReadChar")?,
                line_of_frame: match minor {
                    ..=10 => Some(symbol(c"PyFrame_GetLineNumber")?),
                    11 => None,
                    _ => Some(symbol(c"PyUnstable_InterpreterFrame_GetLine")?),
                },
                line_of_offset: symbol(c"PyCode_Addr2Line")?,
            })
        }
    }
}

// SAFETY: the one pointer in it is only compared.
unsafe impl Send for Interpreter {}
// SAFETY: as above.
unsafe impl Sync for Interpreter {}

/// # Safety
/// `T` must be the type of a pointer to the symbol.
unsafe fn symbol<T>(name: &CStr) -> Option<T> {
    // SAFETY: the caller's promise.
    unsafe {
        let address = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        (!address.is_null()).then(|| std::mem::transmute_copy(&address))
    }
}

/// The pointer at `offset` in `object`, unless it is null.
///
/// # Safety
/// There must be one.
unsafe fn follow(object: Object, offset: usize) -> Option<Object> {
    // SAFETY: the caller's promise.
    Some(unsafe { object.byte_add(offset).cast::<Object>().read() }).filter(|next| !next.is_null())
}
