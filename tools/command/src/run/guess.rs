//! Why a race is only possible, in the report's words.

use curail_protocol::Guess;

pub fn reason(guess: Guess) -> &'static str {
    match guess {
        Guess::WholeTexture => {
            "These bytes belong to a texture or a surface. The kernel that uses it is assumed to touch all of it, but may use only another part."
        }
        Guess::WholeTensor => {
            "A kernel is given a tensor map that covers these bytes. Its copies through that map could not be recorded, so it is assumed to touch the whole tensor, but may use only another part."
        }
        Guess::IndexedConstant => {
            "A kernel indexes a __constant__ array at this byte. Reads of constants cannot be recorded, so it is assumed to read this byte, but may read only others."
        }
        Guess::UnknownOffset => {
            "A kernel indexes an array that starts at this byte, with indices that are not known before it runs. It is assumed to touch this first byte, but may not."
        }
        Guess::Pointer => {
            "A kernel is given a pointer to this byte, and is assumed to touch it. The kernel has no PTX, or its PTX does not show how it uses the pointer."
        }
        Guess::Padding => {
            "This address was found inside a structure that is passed to a kernel. It may be left over in the structure's padding, and not be a pointer that the kernel uses."
        }
        Guess::NeverWrites => {
            "A kernel has never changed the memory that its pointers point to. So it probably adds an offset to them, and may not touch this byte."
        }
        Guess::SmallUpload => {
            "cudaMemcpy from pageable memory can return before the data has arrived. That is rare for so small a copy, and the kernel may not read these bytes at all."
        }
        Guess::TextureHandle => {
            "A parameter of a kernel without PTX equals the handle of a texture or a surface that has these bytes. Handles are small numbers, so it may be an ordinary integer."
        }
        Guess::WhichConstant => {
            "A kernel without PTX indexes a __constant__ array. Its module has several, so it may not be this one."
        }
        Guess::Flag => {
            "The kernel reads these bytes atomically or as volatile, so it may be waiting for the other operation to set a flag here."
        }
        Guess::PolledCounter => {
            "The kernel updates these bytes atomically, so the CPU may be reading a progress counter on purpose."
        }
        Guess::TooManyRanges => {
            "Both operations touch many separate pieces of this range. There were too many to compare, so the two may have no byte in common."
        }
        Guess::UnknownWriter => {
            "These bytes changed while a kernel was running whose writes are not all known. That kernel may have changed them, and not the CPU."
        }
        Guess::StringFunction => {
            "The read came from the C library. Functions such as strlen harmlessly read past the end of a string, so the program may only have read a string next to these bytes."
        }
    }
}
