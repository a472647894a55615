//! Borrowed rectangles of values, whose rows may be spaced apart.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Pod;

use crate::layout::Rect;
use crate::ranges::steps;

pub struct Matrix<'a, T> {
    start: *mut T,
    rows: usize,
    columns: usize,
    stride: usize,
    _values: PhantomData<&'a [T]>,
}

impl<T> Clone for Matrix<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}
impl<T> Copy for Matrix<'_, T> {}
// SAFETY: a matrix is a shared borrow, and a `MatrixMut` an exclusive one, as slices are.
unsafe impl<T: Send + Sync> Send for Matrix<'_, T> {}
// SAFETY: as above.
unsafe impl<T: Send + Sync> Sync for Matrix<'_, T> {}

impl<'a, T: Pod> Matrix<'a, T> {
    /// Views the first `rows * columns` values.
    pub fn new(values: &'a [T], rows: usize, columns: usize) -> Self {
        let start = values[..rows * columns].as_ptr().cast_mut();
        Self { start, rows, columns, stride: columns, _values: PhantomData }
    }

    #[inline(always)]
    pub fn rows(&self) -> usize {
        self.rows
    }

    #[inline(always)]
    pub fn columns(&self) -> usize {
        self.columns
    }

    /// Where row `index` would start. Only rows that exist may be read there.
    #[inline(always)]
    pub fn address(&self, index: usize) -> *const T {
        self.start.wrapping_add(index * self.stride)
    }

    #[inline(always)]
    pub fn row(&self, index: usize) -> &'a [T] {
        assert!(index < self.rows);
        // SAFETY: the row exists, and is borrowed for `'a`.
        unsafe { std::slice::from_raw_parts(self.address(index), self.columns) }
    }

    pub fn window(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        assert!(rows.end <= self.rows && columns.end <= self.columns);
        let start = self.start.wrapping_add(rows.start * self.stride + columns.start);
        Self { start, rows: rows.len(), columns: columns.len(), ..self }
    }

    pub fn with_columns(self, columns: Range<usize>) -> Self {
        self.window(0..self.rows, columns)
    }

    /// A rectangle, counted in cells of which a row has `per_row`.
    pub fn cells(self, rect: &Rect, per_row: usize) -> Self {
        let unit = self.columns / per_row;
        self.window(rect.rows.clone(), rect.columns.start * unit..rect.columns.end * unit)
    }

    /// All rows, which must have no space between them.
    pub fn as_slice(&self) -> &'a [T] {
        assert!(self.is_contiguous());
        // SAFETY: the rows exist, and are borrowed for `'a`.
        unsafe { std::slice::from_raw_parts(self.start, self.rows * self.columns) }
    }

    fn is_contiguous(&self) -> bool {
        self.stride == self.columns
    }
}

impl<'a> Matrix<'a, u8> {
    /// The same bytes as values of another type, for which they must be aligned.
    pub fn cast<T: Pod>(self) -> Matrix<'a, T> {
        let (start, size) = (self.start.cast::<T>(), size_of::<T>());
        assert!(start.is_aligned() && self.stride.is_multiple_of(size));
        let (rows, columns, stride) = (self.rows, self.columns / size, self.stride / size);
        Matrix { start, rows, columns, stride, _values: PhantomData }
    }
}

pub struct MatrixMut<'a, T>(Matrix<'a, T>);

impl<'a, T: Pod> MatrixMut<'a, T> {
    /// Views the first `rows * columns` values.
    pub fn new(values: &'a mut [T], rows: usize, columns: usize) -> Self {
        // SAFETY: the slice is long enough, and borrowed exclusively for `'a`.
        unsafe { Self::from_raw(values[..rows * columns].as_mut_ptr(), rows, columns) }
    }

    /// # Safety
    /// `start` must be aligned and valid for `rows * columns` values during `'a`, and nothing else
    /// may touch a value while the matrix is used to write it.
    pub unsafe fn from_raw(start: *mut T, rows: usize, columns: usize) -> Self {
        Self(Matrix { start, rows, columns, stride: columns, _values: PhantomData })
    }

    /// A second handle, for threads that each write their own part.
    ///
    /// # Safety
    /// No value may be touched through two handles at once.
    pub unsafe fn alias(&self) -> MatrixMut<'_, T> {
        MatrixMut(self.0)
    }

    pub fn reborrow(&mut self) -> MatrixMut<'_, T> {
        MatrixMut(self.0)
    }

    #[inline(always)]
    pub fn as_matrix(&self) -> Matrix<'_, T> {
        self.0
    }

    pub fn into_matrix(self) -> Matrix<'a, T> {
        self.0
    }

    #[inline(always)]
    pub fn row_mut(&mut self, index: usize) -> &mut [T] {
        assert!(index < self.0.rows);
        // SAFETY: the row exists, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.0.address(index).cast_mut(), self.0.columns) }
    }

    pub fn window(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        Self(self.0.window(rows, columns))
    }

    pub fn with_columns(self, columns: Range<usize>) -> Self {
        Self(self.0.with_columns(columns))
    }

    pub fn cells(self, rect: &Rect, per_row: usize) -> Self {
        Self(self.0.cells(rect, per_row))
    }

    /// Cuts it into pieces of at most `rows` rows, each with the rows that it has.
    pub fn split(self, rows: usize) -> impl Iterator<Item = (Range<usize>, Self)> {
        let whole = self.0;
        steps(0..whole.rows, rows)
            .map(move |range| (range.clone(), Self(whole.window(range, 0..whole.columns))))
    }

    /// Cuts it into pieces of the given widths, from the left.
    pub fn split_columns(self, widths: impl Iterator<Item = usize>) -> impl Iterator<Item = Self> {
        widths.scan(0, move |end, width| {
            *end += width;
            Some(Self(self.0.with_columns(*end - width..*end)))
        })
    }

    pub fn copy_from(&mut self, source: Matrix<'_, T>) {
        let Matrix { start, rows, columns, .. } = self.0;
        assert!((source.rows, source.columns) == (rows, columns));
        if source.is_contiguous() && self.0.is_contiguous() {
            // SAFETY: both hold `rows * columns` values, and `self` is exclusive.
            unsafe { start.copy_from_nonoverlapping(source.start, rows * columns) }
        } else {
            (0..rows).for_each(|row| self.row_mut(row).copy_from_slice(source.row(row)));
        }
    }
}
