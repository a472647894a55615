//! Each kernel against a naive twin, on every vector path that this CPU has, at every tail.

use std::collections::BTreeMap;

use half::f16;
use rand::prelude::*;

use super::element::round_stochastically;
use super::*;
use crate::memory::{Buffer, Matrix, MatrixMut};
use crate::table::random::Stream;
use crate::table::{ElementType, Extent, Hyperparameters, Optimizer};
use crate::testing::{OPTIMIZERS, table};

const ROWS: usize = 23;

/// Every tail, each specialised width, and each size of register block.
fn widths() -> impl Iterator<Item = usize> {
    (1..=34).chain([47, 48, 64, 65, 127, 128, 129, 255, 300])
}

fn floats(random: &mut SmallRng, count: usize) -> Vec<f32> {
    (0..count).map(|_| random.random_range(-1.0..1.0)).collect()
}

/// Owned bags, some of them empty.
struct RandomBags {
    ids: Vec<u32>,
    ends: Vec<u32>,
    weights: Option<Vec<f32>>,
}

impl RandomBags {
    fn new(random: &mut SmallRng, count: usize) -> Self {
        let (mut ids, mut ends) = (Vec::new(), Vec::new());
        for _ in 0..count {
            ids.extend((0..random.random_range(0..9)).map(|_| random.random_range(1..ROWS as u32)));
            ends.push(ids.len() as u32);
        }
        let weights = random.random_bool(0.5).then(|| floats(random, ids.len()));
        Self { ids, ends, weights }
    }

    fn bags(&self) -> Bags<'_> {
        Bags { ids: &self.ids, ends: Some(&self.ends), weights: self.weights.as_deref() }
    }

    /// Each id with its bag and its weight.
    fn entries(&self) -> impl Iterator<Item = (usize, usize, f32)> {
        self.ids.iter().enumerate().map(|(index, &id)| {
            let bag = self.ends.iter().position(|&end| index < end as usize).unwrap();
            (id as usize, bag, self.weights.as_ref().map_or(1.0, |weights| weights[index]))
        })
    }
}

fn check_pooling<E: Element + Into<f32>>() {
    let random = &mut SmallRng::seed_from_u64(1);
    for (width, accumulate) in widths().flat_map(|width| [(width, false), (width, true)]) {
        let source: Vec<E> = floats(random, ROWS * width).into_iter().map(E::nearest).collect();
        let (bags, targets) = (RandomBags::new(random, 6), [7, 0, 3, 2, 5, 6]);
        // The output is a window, so a store past its edge shows in the columns beside it.
        let (stride, before) = (width + 3, floats(random, 8 * (width + 3)));

        let mut sums = vec![vec![0.0; width]; 6];
        for (id, bag, weight) in bags.entries() {
            for column in 0..width {
                sums[bag][column] += source[id * width + column].into() * weight;
            }
        }
        let mut expected = before.clone();
        for (sum, target) in sums.iter().zip(targets) {
            for (slot, value) in expected[target as usize * stride + 1..].iter_mut().zip(sum) {
                *slot = if accumulate { *slot + value } else { *value };
            }
        }

        for path in VectorPath::available() {
            let mut found = before.clone();
            for range in [0..2, 2..6] {
                let output = MatrixMut::new(&mut found, 8, stride).with_columns(1..1 + width);
                let (source, targets) = (Matrix::new(&source, ROWS, width), Some(&targets[..]));
                path.run(Pool { source, bags: bags.bags(), range, output, targets, accumulate });
            }
            assert_eq!(found, expected, "{path:?}, width {width}");
        }
    }
}

#[test]
fn pooling_matches_a_naive_sum_bit_for_bit() {
    println!("vector paths: {:?}", VectorPath::available());
    check_pooling::<f32>();
    check_pooling::<f16>();
}

#[test]
fn codes_are_pooled_as_a_naive_sum_would_from_any_column() {
    let random = &mut SmallRng::seed_from_u64(7);
    for (element_type, bits) in [(ElementType::Int8, 8), (ElementType::Int4, 4)] {
        for (width, first) in widths().flat_map(|width| [(width, 0), (width, 3)]) {
            let (spec, bags) = (element_type.arrays()[0], RandomBags::new(random, 6));
            let row_bytes = spec.row_bytes(first + width);
            let bytes: Vec<u8> = (0..ROWS * row_bytes).map(|_| random.random()).collect();
            let scales = floats(random, 2 * ROWS);
            let code = |row: usize, bit: usize| {
                bytes[row * row_bytes + bit / 8] >> (bit % 8) & (255 >> (8 - bits))
            };

            let (mut sums, mut offsets) = (vec![0.0; 6 * width], [0.0; 6]);
            for (id, bag, weight) in bags.entries() {
                offsets[bag] += scales[2 * id + 1] * weight;
                for column in 0..width {
                    let code = f32::from(code(id, (first + column) * bits));
                    sums[bag * width + column] += code * (scales[2 * id] * weight);
                }
            }
            sums.iter_mut().enumerate().for_each(|(at, sum)| *sum += offsets[at / width]);

            let cells = Matrix::new(&bytes, ROWS, row_bytes);
            let cells = cells.with_columns(spec.cells(&(first..first + width)));
            let scales = bytemuck::cast_slice(&scales);
            for path in VectorPath::available() {
                let mut found = vec![f32::NAN; 6 * width];
                let output = MatrixMut::new(&mut found, 6, width);
                let weights = Weights { element_type, first_column: first, cells, scales };
                weights.pool(path, (bags.bags(), 0..6), (output, None));
                assert_eq!(found, sums, "{path:?}, {element_type}, {width} columns from {first}");
            }
        }
    }
}

#[test]
fn grouping_matches_an_ordered_map() {
    let random = &mut SmallRng::seed_from_u64(2);
    for count in [0, 1, 47, 48, 49, 700, 5000] {
        for largest in [0, 1, 1023, 1024, 500_000, u32::MAX] {
            let ids: Vec<u32> = (0..count).map(|_| random.random_range(0..=largest)).collect();
            let mut expected: BTreeMap<u32, Vec<u32>> = BTreeMap::new();
            ids.iter().zip(0..).for_each(|(&id, at)| expected.entry(id).or_default().push(at));

            let keys = ids.iter().zip(0..).map(|(&id, at)| Groups::key(id, at));
            let groups = Groups::new(Buffer::collect(count, keys));
            let starts = std::iter::once(&0).chain(groups.ends.iter());
            let values = starts
                .zip(&*groups.ends)
                .map(|(&a, &b)| groups.values[a as usize..b as usize].to_vec());
            let found: Vec<_> = groups.ids.iter().copied().zip(values).collect();
            assert_eq!(found, Vec::from_iter(expected));
        }
    }
}

const SETTINGS: Hyperparameters = Hyperparameters {
    lr: 0.1,
    lr_decay: 0.05,
    weight_decay: 0.01,
    eps: 1e-2,
    betas: (0.8, 0.9),
    maximize: false,
    frozen: false,
};
const STEP: u64 = 3;
const WORLD_SIZE: usize = 2;

/// The formulas of `torch.optim`, in `f64`, for one row. `g` already has its weight decay.
fn naive_step(optimizer: Optimizer, g: &[f64], weights: &mut [f64], state: [&mut [f64]; 2]) {
    let Hyperparameters { lr, lr_decay, eps, betas: (beta1, beta2), .. } = SETTINGS;
    let ([first, second], step) = (state, STEP as f64);
    let decayed = lr / (1.0 + (step - 1.0) * lr_decay);
    if optimizer == Optimizer::RowWiseAdagrad {
        first[0] += g.iter().map(|g| g * g).sum::<f64>() / g.len() as f64;
    }
    for (column, g) in g.iter().enumerate() {
        weights[column] -= match optimizer {
            Optimizer::Sgd => lr * g,
            Optimizer::RowWiseAdagrad => decayed * g / (first[0].sqrt() + eps),
            Optimizer::Adagrad => {
                first[column] += g * g;
                decayed * g / (first[column].sqrt() + eps)
            }
            Optimizer::Adam => {
                first[column] = beta1 * first[column] + (1.0 - beta1) * g;
                second[column] = beta2 * second[column] + (1.0 - beta2) * g * g;
                let mean = first[column] / (1.0 - beta1.powf(step));
                lr * mean / ((second[column] / (1.0 - beta2.powf(step))).sqrt() + eps)
            }
        };
    }
}

fn assert_close(found: &[f32], expected: &[f64], tolerance: f64, what: &str) {
    assert_eq!(found.len(), expected.len());
    for (&found, expected) in found.iter().zip(expected) {
        let error = (f64::from(found) - expected).abs() / expected.abs().max(1.0);
        assert!(error <= tolerance, "{what}: {found} is not {expected}");
    }
}

fn check_update<E: Element + Into<f32>>(optimizer: Optimizer, width: usize, tolerance: f64) {
    let random = &mut SmallRng::seed_from_u64(width as u64);
    let spec = table("t", ROWS, width, optimizer);
    let rule = Rule::new(&spec, &SETTINGS, STEP, WORLD_SIZE);
    let weights: Vec<E> = floats(random, ROWS * width).into_iter().map(E::nearest).collect();
    let columns = [1, 2].map(|array| {
        spec.arrays().get(array).map_or(0, |a| if a.extent == Extent::Row { 1 } else { width })
    });
    let state = columns.map(|c| Vec::from_iter(floats(random, ROWS * c).into_iter().map(f32::abs)));
    let sources = [(); 2].map(|()| (RandomBags::new(random, 4), floats(random, 4 * width)));
    let (rows, scales) = ([3, 1, 0, 2], [0.5, 1.0, 0.25, 2.0]);

    let mut totals: BTreeMap<usize, Vec<f64>> = BTreeMap::new();
    for (bags, gradients) in &sources {
        for (id, bag, weight) in bags.entries() {
            let row = &gradients[rows[bag] as usize * width..];
            for (total, g) in totals.entry(id).or_insert(vec![0.0; width]).iter_mut().zip(row) {
                *total += f64::from(g * weight * scales[bag]);
            }
        }
    }
    let widen = |values: &[f32]| Vec::from_iter(values.iter().copied().map(f64::from));
    let mut expected = widen(&Vec::from_iter(weights.iter().map(|&weight| weight.into())));
    let (mut expected_state, mut expected_norms) = (state.each_ref().map(|s| widen(s)), Vec::new());
    for (&id, total) in &totals {
        let row = &mut expected[id * width..][..width];
        let decayed = total.iter().zip(&*row).map(|(g, w)| g / 2.0 + SETTINGS.weight_decay * w);
        let g: Vec<_> = decayed.collect();
        expected_norms.push(g.iter().map(|g| g * g).sum());
        let [first, second] = &mut expected_state;
        naive_step(
            optimizer,
            &g,
            row,
            [&mut first[id * columns[0]..], &mut second[id * columns[1]..]],
        );
    }

    let parts = sources.each_ref().map(|(bags, gradients)| Part {
        bags: bags.bags(),
        gradients: Matrix::new(gradients, 4, width),
        rows: Some(&rows),
        scales: Some(&scales),
    });
    let (gradient, rule, count) = (&Gradient::new(&parts, width), &rule, totals.len());
    let results = VectorPath::available().into_iter().map(|path| {
        let (mut weights, mut state) = (weights.clone(), state.clone());
        let (mut sums, mut norms) = (vec![0.0; count * width], vec![0.0; count]);
        path.run(Totals {
            gradient,
            range: 0..count,
            output: MatrixMut::new(&mut sums, count, width),
        });
        let before = Matrix::new(&weights, ROWS, width);
        path.run(Norms { gradient, range: 0..count, rule, weights: before, output: &mut norms });
        // One half works its norms out, and the other is given them.
        for (range, norms) in [(0..count / 2, None), (count / 2..count, Some(&norms[..]))] {
            let weights = MatrixMut::new(&mut weights, ROWS, width);
            let state = state.each_mut().map(|array| {
                let columns = array.len() / ROWS;
                (columns > 0).then(|| MatrixMut::new(array, ROWS, columns))
            });
            path.run(Apply { gradient, range, rule, weights, state, norms, origin: (0, 0) });
        }
        (Vec::from_iter(weights.into_iter().map(Into::into)), state, sums, norms)
    });

    let results: Vec<_> = results.collect();
    let ((weights, state, sums, norms), what) = (&results[0], format!("{optimizer:?} x {width}"));
    assert!(results.iter().all(|other| *other == results[0]), "{what}: the paths differ");
    assert_close(weights, &expected, tolerance, &what);
    assert_close(&state.concat(), &expected_state.concat(), 1e-5, &what);
    assert_close(sums, &totals.into_values().flatten().collect::<Vec<_>>(), 1e-5, &what);
    assert_close(norms, &expected_norms, 1e-5, &what);
}

#[test]
fn updates_match_the_formulas_and_give_the_same_bits_on_every_path() {
    for (optimizer, width) in OPTIMIZERS.into_iter().flat_map(|o| widths().map(move |w| (o, w))) {
        check_update::<f32>(optimizer, width, 1e-5);
        check_update::<f16>(optimizer, width, 1e-3);
    }
}

#[test]
fn stochastic_rounding_keeps_exact_values_and_has_no_bias() {
    for half in (0..=u16::MAX).map(f16::from_bits).filter(|half| !half.is_nan()) {
        for random in [0, 1 << 31, u32::MAX] {
            assert_eq!(round_stochastically(half.to_f32(), random), half.to_f32());
        }
    }
    assert!(round_stochastically(f32::NAN, 0).is_nan());
    // Subnormals, both sides of a power of two, and the largest.
    for below in [0x0000, 0x0001, 0x03ff, 0x3bff, 0x3c00, 0x7bfe, 0x8001, 0xbc00] {
        let [near, far] = [below, below + 1].map(|bits| f16::from_bits(bits).to_f32());
        let value = near + (far - near) / 4.0;
        let rounded: Vec<_> =
            (0..4096).map(|level| round_stochastically(value, level << 20)).collect();
        assert_eq!(rounded.iter().filter(|&&result| result == far).count(), 1024);
        assert_eq!(rounded.iter().filter(|&&result| result == near).count(), 3072);
    }
}

#[test]
fn initial_weights_are_uniform_and_depend_only_on_their_place() {
    let (rows, columns) = (2000, 50);
    let draw = |path, seed, origin: (usize, usize)| {
        let (rows, columns) = (rows - origin.0, columns - origin.1);
        let mut values = vec![0.0_f32; rows * columns];
        let stream = Stream::for_initial_weights("t", seed);
        initialise(path, stream, (-1.0, 3.0), origin, MatrixMut::new(&mut values, rows, columns));
        values
    };
    let whole = draw(VectorPath::available()[0], 7, (0, 0));
    let corner: Vec<_> =
        whole.chunks(columns).skip(11).flat_map(|row| &row[5..]).copied().collect();
    for path in VectorPath::available() {
        assert_eq!(draw(path, 7, (11, 5)), corner);
    }

    let mut histogram = [0; 10];
    whole.iter().for_each(|value| histogram[((value + 1.0) * 2.5) as usize] += 1);
    assert!(histogram.iter().all(|count| (9600..10400).contains(count)), "{histogram:?}");
    let other_seed = draw(VectorPath::available()[0], 8, (0, 0));
    for neighbours in [&whole[1..], &whole[columns..], &other_seed] {
        let products = whole.iter().zip(neighbours).map(|(a, b)| (a - 1.0) * (b - 1.0));
        assert!((products.sum::<f32>() / whole.len() as f32).abs() < 0.02);
    }
}
