//! Why a race is only possible, in the report's words.

use curail_protocol::Guess;

pub fn reason(guess: Guess) -> &'static str {
    match guess {
        Guess::WholeTexture => {
            "A kernel uses a texture or a surface over these bytes, and is assumed to touch all of it."
        }
        Guess::UnknownOffset => {
            "A kernel has a pointer to this byte, and adds offsets to it that are not known before it runs."
        }
        Guess::Pointer => {
            "A kernel is given a pointer to this byte, but which bytes it touches is not known."
        }
        Guess::Padding => {
            "The pointer is in a structure, whose padding can hold an address that the kernel never uses."
        }
        Guess::NeverWrites => {
            "A kernel was never seen to write at its pointers, so it probably works at an offset from them."
        }
        Guess::SmallUpload => {
            "So small an upload is seldom late, and the kernel is not known to read these bytes."
        }
        Guess::TextureHandle => {
            "A kernel without PTX has a parameter that equals the handle of a texture or a surface over these bytes."
        }
        Guess::Flag => {
            "The kernel reads these bytes atomically or as volatile, so they may be a flag that is set on purpose."
        }
        Guess::TooManyRanges => {
            "Both touch scattered bytes in this range, and there were too many of those to compare."
        }
        Guess::UnknownWriter => {
            "The bytes changed while a kernel ran whose writes are not all known, so that kernel may have changed them."
        }
        Guess::StringFunction => {
            "The read was made by the C library, whose string functions read past the end of their text."
        }
    }
}
