//! `f32` matrix products on one thread, for matrices so small that a BLAS spends its time setting up.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::{Lanes, Simd, WIDEST, parts, vectorized};

/// The rows of the right matrix in a panel, which then fits in the L1 cache beside the left one.
const DEPTH: usize = 128;
/// The most columns in a panel: two vectors.
const COLUMNS: usize = 2 * WIDEST;
/// The most rows of a left matrix for which packing a panel would take longer than the product.
const THIN: usize = 4;
/// The vectors of one output row that are summed together without a panel.
const SPAN: usize = 8;

/// A dense matrix, or the transpose of one.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a> {
    data: &'a [f32],
    rows: usize,
    columns: usize,
    transposed: bool,
}

impl<'a> Matrix<'a> {
    /// The first `rows * columns` elements of `data`, a row at a time.
    pub fn new(data: &'a [f32], rows: usize, columns: usize) -> Self {
        Self { data: &data[..rows * columns], rows, columns, transposed: false }
    }

    pub fn transpose(self) -> Self {
        Self { data: self.data, rows: self.columns, columns: self.rows, transposed: !self.transposed }
    }

    /// The distances to the next row and to the next column.
    #[inline(always)]
    fn strides(self) -> (usize, usize) {
        if self.transposed { (1, self.rows) } else { (self.columns, 1) }
    }
}

#[repr(align(64))]
struct Panel([f32; DEPTH * COLUMNS]);

/// `output = left · right + bias`, where `bias` is added to every row.
pub(crate) fn matmul(left: Matrix, right: Matrix, bias: Option<&[f32]>, output: &mut [f32]) {
    assert!(left.columns == right.rows && left.columns > 0);
    if right.columns <= 8 && right.rows >= 16 && right.transposed && !left.transposed {
        return dot_products(left, right.transpose(), bias, output);
    }
    let mut panel = Panel([0.0; DEPTH * COLUMNS]);
    vectorized!(|simd| by_panels(simd, left, right, bias, &mut panel, output))
}

#[inline(always)]
fn by_panels<S: Simd>(
    simd: S,
    left: Matrix,
    right: Matrix,
    bias: Option<&[f32]>,
    Panel(panel): &mut Panel,
    output: &mut [f32],
) {
    let lanes = Lanes::<f32, S>::LEN;
    let thin = left.rows <= THIN && !right.transposed && bias.is_none();
    let unpacked = if thin { right.columns - right.columns % (SPAN * lanes) } else { 0 };
    for depth in parts(0..right.rows, DEPTH) {
        for column in (0..unpacked).step_by(SPAN * lanes) {
            add_rows(simd, left, right, depth.clone(), column, output);
        }
        for columns in parts(unpacked..right.columns, 2 * lanes) {
            let panel = &mut panel[..depth.len() * 2 * lanes];
            pack(simd, right, depth.start, columns.start, columns.len(), panel);
            let strip = Strip { simd, left, panel, first: depth.start, column: columns.start, bias };
            if columns.len() > lanes {
                strip.fill::<2>(right.columns, output);
            } else {
                strip.fill::<1>(right.columns, output);
            }
        }
    }
}

/// The product over `depth` for [`SPAN`] vectors from `column` on, straight from the rows of `right`.
#[inline(always)]
fn add_rows<S: Simd>(
    simd: S,
    left: Matrix,
    right: Matrix,
    depth: Range<usize>,
    column: usize,
    output: &mut [f32],
) {
    let (lanes, zero, (down, across)) =
        (Lanes::<f32, S>::LEN, Lanes::<f32, S>::splat(simd, 0.0), left.strides());
    for row in 0..left.rows {
        let mut sums = [zero; SPAN];
        for k in depth.clone() {
            let value = zero.with(S::f32s::splat(simd, left.data[row * down + k * across]));
            let factors = &right.data[k * right.columns + column..][..SPAN * lanes];
            for (v, sum) in sums.iter_mut().enumerate() {
                *sum = value.mul_add(Lanes::load(simd, factors, v * lanes), *sum);
            }
        }
        let output = &mut output[row * right.columns + column..][..SPAN * lanes];
        for (v, sum) in sums.into_iter().enumerate() {
            let earlier = if depth.start > 0 { Lanes::load(simd, output, v * lanes) } else { zero };
            (sum + earlier).store(output, v * lanes);
        }
    }
}

/// Copies `width` columns from `(row, column)` on into rows of two vectors. The rest of each row
/// is left over from earlier panels, and its products are never stored.
#[inline(always)]
fn pack<S: Simd>(simd: S, from: Matrix, row: usize, column: usize, width: usize, panel: &mut [f32]) {
    let lanes = Lanes::<f32, S>::LEN;
    if !from.transposed {
        for (to, from) in
            panel.chunks_exact_mut(2 * lanes).zip(from.data[row * from.columns..].chunks(from.columns))
        {
            Lanes::load(simd, from, column).store(to, 0);
            if width > lanes {
                Lanes::load(simd, from, column + lanes).store(to, lanes);
            }
        }
        return;
    }
    let source = |j: usize| &from.data[(column + j) * from.rows + row..];
    // Four columns at a time make one 128-bit store of each row.
    for j in (0..width / 4).map(|group| 4 * group) {
        let fours = source(j).iter().zip(source(j + 1)).zip(source(j + 2)).zip(source(j + 3));
        for (to, (((&a, &b), &c), &d)) in panel.chunks_exact_mut(2 * lanes).zip(fours) {
            to[j..j + 4].copy_from_slice(&[a, b, c, d]);
        }
    }
    for j in width / 4 * 4..width {
        for (to, &value) in panel.chunks_exact_mut(2 * lanes).zip(source(j)) {
            to[j] = value;
        }
    }
}

/// The product of some columns of `left`, from `first` on, and a panel.
#[derive(Clone, Copy)]
struct Strip<'a, S> {
    simd: S,
    left: Matrix<'a>,
    panel: &'a [f32],
    first: usize,
    /// Where the panel's columns start in the output.
    column: usize,
    bias: Option<&'a [f32]>,
}

impl<S: Simd> Strip<'_, S> {
    #[inline(always)]
    fn fill<const VECTORS: usize>(self, width: usize, output: &mut [f32]) {
        let (rows, mut row) = (self.left.rows, 0);
        // Six rows of two vectors fill AVX2's sixteen registers. Eight rows are better as two fours.
        while rows - row >= 6 && rows - row != 8 {
            self.tile::<6, VECTORS>(row, width, output);
            row += 6;
        }
        while rows - row >= 4 {
            self.tile::<4, VECTORS>(row, width, output);
            row += 4;
        }
        for row in row..rows {
            self.tile::<1, VECTORS>(row, width, output);
        }
    }

    #[inline(always)]
    #[expect(
        clippy::needless_range_loop,
        reason = "constant ranges unroll, which keeps the sums in registers"
    )]
    fn tile<const ROWS: usize, const VECTORS: usize>(self, row: usize, width: usize, output: &mut [f32]) {
        let (simd, lanes, (down, across)) = (self.simd, Lanes::<f32, S>::LEN, self.left.strides());
        let (zero, output) = (Lanes::<f32, S>::splat(simd, 0.0), &mut output[row * width..][..ROWS * width]);
        let mut sums = [[zero; VECTORS]; ROWS];
        let steps = self.panel.chunks_exact(2 * lanes);
        let left = &self.left.data[row * down + self.first * across..];
        assert!(steps.len() > 0 && (ROWS - 1) * down + (steps.len() - 1) * across < left.len());
        for (k, right) in steps.enumerate() {
            let mut factors = [zero; VECTORS];
            for v in 0..VECTORS {
                factors[v] = Lanes::load(simd, right, v * lanes);
            }
            for i in 0..ROWS {
                // SAFETY: the assertion above covers the largest `i` and `k`. A check here would
                // take as many instructions as the arithmetic.
                let value = unsafe { *left.get_unchecked(i * down + k * across) };
                let value = zero.with(S::f32s::splat(simd, value));
                for v in 0..VECTORS {
                    sums[i][v] = value.mul_add(factors[v], sums[i][v]);
                }
            }
        }
        for v in 0..VECTORS {
            let at = self.column + v * lanes;
            let bias = match self.bias {
                Some(bias) => Lanes::load(simd, bias, at),
                None => zero,
            };
            for i in 0..ROWS {
                let output = &mut output[i * width..][..width];
                let earlier = if self.first > 0 { Lanes::load(simd, output, at) } else { bias };
                (sums[i][v] + earlier).store(output, at);
            }
        }
    }
}

/// `output = left · rightᵀ + bias`, for two matrices that are not transposed. It is the faster way
/// for few rows on either side, and the bits of a row do not depend on the rows beside it.
pub(crate) fn dot_products(left: Matrix, right: Matrix, bias: Option<&[f32]>, output: &mut [f32]) {
    assert!(left.columns == right.columns && !left.transposed && !right.transposed);
    let (len, count) = (left.columns, right.rows);
    vectorized!(|simd| {
        for (row, output) in left.data.chunks_exact(len).zip(output.chunks_exact_mut(count)) {
            let mut j = 0;
            while j + 4 <= count {
                dots::<_, 4>(simd, row, &right.data[j * len..], &mut output[j..]);
                j += 4;
            }
            if j + 2 <= count {
                dots::<_, 2>(simd, row, &right.data[j * len..], &mut output[j..]);
                j += 2;
            }
            if j < count {
                dots::<_, 1>(simd, row, &right.data[j * len..], &mut output[j..]);
            }
            output.iter_mut().zip(bias.unwrap_or_default()).for_each(|(sum, bias)| *sum += bias);
        }
    })
}

/// The dot products of `row` with the first `COUNT` rows of `others`.
#[inline(always)]
fn dots<S: Simd, const COUNT: usize>(simd: S, row: &[f32], others: &[f32], output: &mut [f32]) {
    let (lanes, len) = (Lanes::<f32, S>::LEN, row.len());
    let others: [&[f32]; COUNT] = std::array::from_fn(|j| &others[j * len..][..len]);
    let (mut sums, mut at) = ([Lanes::<f32, S>::splat(simd, 0.0); COUNT], 0);
    while at + lanes <= len {
        let values = Lanes::load(simd, &row[at..at + lanes], 0);
        for j in 0..COUNT {
            sums[j] = values.mul_add(Lanes::load(simd, &others[j][at..at + lanes], 0), sums[j]);
        }
        at += lanes;
    }
    if at < len {
        let values = Lanes::load(simd, row, at);
        for j in 0..COUNT {
            sums[j] = values.mul_add(Lanes::load(simd, others[j], at), sums[j]);
        }
    }
    for j in 0..COUNT {
        output[j] = sums[j].raw.reduce_sum();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::isa;

    /// Small integers, so that every sum is exact in any order.
    fn integers(len: usize, seed: usize) -> Vec<f32> {
        (0..len).map(|i| ((i * i + seed * i + seed) % 13) as f32 - 6.0).collect()
    }

    fn view(data: &[f32], rows: usize, columns: usize, transposed: bool) -> Matrix<'_> {
        if transposed {
            Matrix::new(data, columns, rows).transpose()
        } else {
            Matrix::new(data, rows, columns)
        }
    }

    fn check(m: usize, k: usize, n: usize, [flip_left, flip_right, biased]: [bool; 3]) {
        let (a, b, bias) = (integers(m * k, 1), integers(k * n, 2), integers(n, 3));
        let bias = biased.then_some(&bias[..]);
        let term = |i, j, p| {
            a[if flip_left { p * m + i } else { i * k + p }]
                * b[if flip_right { j * k + p } else { p * n + j }]
        };
        let expected: Vec<f32> = (0..m * n)
            .map(|at| {
                bias.map_or(0.0, |bias| bias[at % n]) + (0..k).map(|p| term(at / n, at % n, p)).sum::<f32>()
            })
            .collect();
        let (left, right) = (view(&a, m, k, flip_left), view(&b, k, n, flip_right));
        for level in isa::every_level() {
            let (mut got, mut panel) = (vec![f32::NAN; m * n], Panel([f32::NAN; DEPTH * COLUMNS]));
            vectorized!(level, |simd| by_panels(simd, left, right, bias, &mut panel, &mut got));
            assert_eq!(got, expected, "{m} x {k} x {n}");
        }
        let mut got = vec![f32::NAN; m * n];
        matmul(left, right, bias, &mut got);
        assert_eq!(got, expected, "{m} x {k} x {n}");
    }

    #[test]
    fn every_tile_and_remainder_gives_the_product() {
        for form in (0..8).map(|bits| [1, 2, 4].map(|bit| bits & bit != 0)) {
            for (m, k) in [(1, 1), (3, 17), (4, 130), (5, 300), (8, 128), (11, 129), (14, 16)] {
                (1..=9).chain([15, 16, 17, 31, 33, 50, 128, 277]).for_each(|n| check(m, k, n, form));
            }
        }
    }
}
