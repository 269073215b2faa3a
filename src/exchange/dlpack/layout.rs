//! Where a tensor's elements are in a buffer.

use std::ops::Range;

use super::abi::DLDataType;
use crate::base::error::{Error, Result};

/// No library that has DLPack allows more. It also bounds what is read of a tensor that is not one.
const MOST_DIMENSIONS: usize = 64;

/// Where a tensor's elements are in a buffer, and how the tensor may be used.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TensorLayout {
    /// The type of the elements.
    pub dtype: DLDataType,
    /// The number of elements along each dimension. There are at most 64 dimensions.
    pub shape: Vec<i64>,
    /// The distance between neighbours along each dimension, in elements. It may be zero or negative. If
    /// the list is empty, the tensor is contiguous in row-major order.
    pub strides: Vec<i64>,
    /// The bytes from the buffer's start to the element whose indices are all zero.
    pub offset: usize,
    /// Whether the consumer must not write the tensor.
    pub read_only: bool,
    /// Whether the tensor is described as device memory even though it is pinned or managed. PyTorch and JAX
    /// need this to run kernels on such memory.
    pub as_device_memory: bool,
    /// For an export, this makes three promises about the stream that you export on. First, the stream still
    /// exists when the tensor is deleted. Second, no other thread is starting a capture of it at that moment.
    /// Third, all of the consumer's work on the tensor is on that stream, or that stream is made to wait for the
    /// work before the deletion. PyTorch and CuPy keep the third promise while you stay on one stream, but JAX
    /// does not. [`Stream::export_tensor`](crate::Stream::export_tensor) says what you gain.
    pub single_stream: bool,
}

impl TensorLayout {
    /// A contiguous, writable tensor at the start of a buffer, in row-major order.
    pub fn new(dtype: DLDataType, shape: &[i64]) -> Self {
        let (shape, strides) = (shape.into(), Vec::new());
        let (offset, read_only, as_device_memory, single_stream) = Default::default();
        Self { dtype, shape, strides, offset, read_only, as_device_memory, single_stream }
    }

    /// Copies a layout out of C's arrays.
    ///
    /// # Safety
    /// Unless it is null, each array must have `dimensions` numbers.
    pub(crate) unsafe fn from_raw(
        dtype: DLDataType,
        dimensions: i64,
        shape: *const i64,
        strides: *const i64,
    ) -> Result<Self> {
        let count = check_dimensions(dimensions)?;
        if count > 0 && shape.is_null() {
            return Err(Error::invalid("the tensor's shape is NULL"));
        }
        let copy = |array: *const i64| {
            // SAFETY: the caller's promise.
            let read = |index| unsafe { array.add(index).read_unaligned() };
            Vec::from_iter((0..if array.is_null() { 0 } else { count }).map(read))
        };
        Ok(Self { strides: copy(strides), ..Self::new(dtype, &copy(shape)) })
    }

    /// CuPy divides a stride in bytes by the element's size as if it had no sign. Such a stride still gives
    /// the right address, because the product wraps around.
    pub(super) fn restore_negative_strides(&mut self) {
        let size = (i64::from(self.dtype.bits) * i64::from(self.dtype.lanes) / 8).max(1);
        for stride in &mut self.strides {
            let bytes = (*stride as u64).checked_mul(size as u64);
            *stride = bytes.map_or(*stride, |bytes| bytes as i64 / size);
        }
    }

    /// Checks the layout and fills in its strides. Returns the bytes from the lowest element to the end of
    /// the highest, counted from the element whose indices are all zero.
    pub(super) fn complete(&mut self) -> Result<Range<isize>> {
        let Self { dtype, shape, strides, .. } = self;
        check_dimensions(shape.len() as i64)?;
        let bits = i64::from(dtype.bits) * i64::from(dtype.lanes);
        if bits == 0 || shape.iter().any(|&size| size < 0) {
            return Err(Error::invalid(format!("no tensor has {dtype:?} and the shape {shape:?}")));
        }
        if strides.is_empty() {
            *strides = vec![1i64; shape.len()];
            for axis in (1..shape.len()).rev() {
                strides[axis - 1] = strides[axis].saturating_mul(shape[axis].max(1));
            }
        } else if strides.len() != shape.len() {
            return Err(Error::invalid(format!(
                "the shape {shape:?} cannot have the strides {strides:?}"
            )));
        }
        if shape.contains(&0) {
            return Ok(0..0);
        }
        let span = || {
            let (mut lowest, mut end) = (0, bits);
            for (size, stride) in shape.iter().zip(&*strides) {
                let reach = (size - 1).checked_mul(*stride)?.checked_mul(bits)?;
                let side = if reach < 0 { &mut lowest } else { &mut end };
                *side = side.checked_add(reach)?;
            }
            Some(lowest.div_euclid(8) as isize..(end.checked_add(7)? / 8) as isize)
        };
        span().ok_or_else(|| {
            Error::invalid(format!(
                "the size of the shape {shape:?} with the strides {strides:?} overflows"
            ))
        })
    }
}

fn check_dimensions(count: i64) -> Result<usize> {
    usize::try_from(count).ok().filter(|&count| count <= MOST_DIMENSIONS).ok_or_else(|| {
        Error::invalid(format!("a tensor has 0 to {MOST_DIMENSIONS} dimensions, and not {count}"))
    })
}
