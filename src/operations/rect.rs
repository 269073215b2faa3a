//! The shape of a 2D copy, and the bytes that it declares.

use std::sync::Arc;

use curail_order::Pattern;

use crate::base::error::{Error, Result};
use crate::memory::place::Extent;
use crate::objects::usage::Use;

/// A gap between rows that is narrower than this, and than the rows, is taken for padding.
const LARGEST_PADDING: usize = 512;

/// The shape of a 2D copy, in elements. Each side starts at its first element.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rect {
    /// The length of a row.
    pub width: usize,
    /// The number of rows.
    pub rows: usize,
    /// The distance from one of the target's rows to the next.
    pub target_pitch: usize,
    /// The distance from one of the source's rows to the next.
    pub source_pitch: usize,
}

impl Rect {
    pub(crate) fn line(size: usize) -> Self {
        Self { width: size, rows: 1, target_pitch: size, source_pitch: size }
    }

    /// The same in bytes, if it fits in a target and a source of these sizes. Rows without gaps
    /// become one.
    pub(crate) fn fit<T>(self, target_size: usize, source_size: usize) -> Result<Self> {
        let Self { width, rows, .. } = self;
        if width == 0 || rows == 0 {
            return Ok(Self::line(0));
        }
        let sides = [
            ("target", self.target_pitch, target_size),
            ("source", self.source_pitch, source_size),
        ];
        for (side, pitch, size) in sides {
            let len = size / size_of::<T>();
            if pitch < width {
                return Err(Error::invalid(format!(
                    "the {side}'s pitch, {pitch}, is less than the width, {width}"
                )));
            }
            if pitch
                .checked_mul(rows - 1)
                .and_then(|last| last.checked_add(width))
                .is_none_or(|end| end > len)
            {
                return Err(Error::invalid(format!(
                    "{rows} rows of {width} at a pitch of {pitch} do not fit in the {side}'s {len}"
                )));
            }
        }
        if rows == 1 || (self.target_pitch, self.source_pitch) == (width, width) {
            return Ok(Self::line(width * rows * size_of::<T>()));
        }
        let [width, target_pitch, source_pitch] =
            [width, self.target_pitch, self.source_pitch].map(|len| len * size_of::<T>());
        Ok(Self { width, rows, target_pitch, source_pitch })
    }

    /// A line, if both sides have the same size.
    pub(crate) fn whole(target_size: usize, source_size: usize) -> Result<Self> {
        if target_size != source_size {
            return Err(Error::invalid(format!(
                "the target has {target_size} bytes and the source {source_size}; narrow the larger"
            )));
        }
        Ok(Self::line(target_size))
    }

    pub(crate) fn extent(self) -> Extent {
        Extent { width: self.width, rows: self.rows }
    }
}

impl Extent {
    /// The bytes that rows at `pitch` touch, within their span. It is `None` if only padding lies
    /// between them. With a pattern, tiles side by side are not ordered against each other.
    pub(crate) fn pattern(self, pitch: usize) -> Option<Arc<Pattern>> {
        let has_gaps = self.rows > 1 && pitch - self.width >= self.width.min(LARGEST_PADDING);
        has_gaps.then(|| Arc::new(Pattern::Rows { width: self.width, pitch }))
    }

    /// The bytes of `side` that rows at `pitch` touch, given their [`pattern`](Self::pattern).
    pub(crate) fn declare<'a>(
        self,
        side: Use<'a>,
        pitch: usize,
        pattern: &'a Option<Arc<Pattern>>,
    ) -> Use<'a> {
        Use { pattern: pattern.as_ref(), ..side.part(0, self.span(pitch)) }
    }
}
