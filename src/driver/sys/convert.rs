//! Conversions between these handles and those of the `cuda-driver-sys` crate.

/// Turns a raw handle into the `cuda-driver-sys` crate's type for it, or back. Unlike a pointer
/// cast, it cannot make a stream of an event.
///
/// Devices and addresses have the same types in both. curail makes no call through that crate,
/// which links `libcuda` at build time, ends at CUDA 10.2, and holds results in an enum that lacks
/// newer drivers' codes.
///
/// ```no_run
/// use curail::sys::Convert;
/// use curail::{Context, Stream};
///
/// # fn example(context: &Context, theirs: cuda_driver_sys::CUstream) -> curail::Result<()> {
/// // SAFETY: the stream outlives the borrowed handle.
/// let stream = unsafe { Stream::borrow(context, theirs.convert()) }?;
/// let same: cuda_driver_sys::CUstream = stream.as_raw().convert();
/// # Ok(()) }
/// ```
pub trait Convert: sealed::Sealed {
    /// The other crate's type for the same handle.
    type Other;

    /// The same handle, as the other type. Its ownership does not change.
    fn convert(self) -> Self::Other;
}

mod sealed {
    /// Keeps other crates from implementing `Convert`, so that it can grow.
    pub trait Sealed {}
}

macro_rules! convert {
    ($from:ty => $to:ty) => {
        impl sealed::Sealed for $from {}

        impl Convert for $from {
            type Other = $to;

            fn convert(self) -> $to {
                self.cast()
            }
        }
    };
    ($($handle:ident),*) => {$(
        convert!(super::$handle => cuda_driver_sys::$handle);
        convert!(cuda_driver_sys::$handle => super::$handle);
    )*};
}

convert!(CUcontext, CUstream, CUevent, CUmodule, CUfunction, CUarray);
convert!(CUgraph, CUgraphNode, CUgraphExec);
