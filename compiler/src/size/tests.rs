use super::*;

fn var(id: usize, extent: impl Into<Size>) -> Size {
    Size::index(Var::new(id), &extent.into())
}

#[test]
fn reshaping_there_and_back_leaves_no_division() {
    let batch = Size::symbol("batch");
    let length = Size::symbol("length");
    for length in [length.clone(), &length + 1, Size::from(7)] {
        let heads = Shape::from_iter([batch.clone(), length, 12.into(), 32.into()]);
        let position = var(0, heads.elements());
        assert_eq!(heads.flatten(&heads.unflatten(&position)), position);
        assert_eq!(heads.unflatten(&heads.flatten(&heads.indices())), heads.indices());
    }
}

#[test]
fn a_lane_separates_from_its_vector() {
    let vector = var(0, Size::symbol("n") * 48);
    let lane = var(1, 8);
    let (row, column) = (&vector * 8 + &lane).div_mod(&384.into());
    assert_eq!(row.to_string(), "i0 / 48");
    assert_eq!(column.to_string(), "(i0 % 48) * 8 + i1");
}

#[test]
fn whole_vectors_stay_inside_a_row_of_any_length() {
    let n = Size::symbol("n");
    let element = var(0, n.floor_div(&8.into())) * 8 + var(1, 8);
    assert!(element.within(&n));
    assert!(!(element + 1).within(&n));
}

#[test]
fn overflow_is_never_cancelled() {
    let huge = Size::from(i64::MAX) * 2;
    assert_eq!((&huge - &huge).eval(&Sizes::new()), None);
    assert_eq!((Size::symbol("n") * i64::MAX).eval(&[("n".into(), 2)].into()), None);
}

#[test]
fn reach_counts_what_is_divided_or_cancelled() {
    let (n, sizes) = (Size::symbol("n"), Sizes::from([("n".into(), 100)]));
    assert_eq!((var(0, 71) * &n).floor_div(&71.into()).reach(&sizes), Some(7000));
    assert_eq!((&n * &n - var(0, &n) * &n).reach(&sizes), Some(10_000));
    assert_eq!(n.minimum(&5000.into()).reach(&sizes), Some(5000));
    assert_eq!((var(0, &n) * (1i64 << 57)).modulo(&7.into()).reach(&sizes), None);
}

/// Builds random expressions beside their plain values. Every simplification and every proof must agree with them.
#[test]
fn simplification_and_proofs_agree_with_arithmetic() {
    let mut state = 1u64;
    let mut below = |limit: i64| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 33) as i64 % limit
    };
    for _ in 0..1500 {
        let n = 1 + below(6);
        let m = below(5);
        let sizes = Sizes::from([("n".into(), n as u64), ("m".into(), m as u64)]);
        let index = [below(n), below(4), below(4 * n), below(m + 1)];
        let sn = Size::symbol("n");
        let sm = Size::symbol("m");
        let divisors =
            [(sn.clone(), n), (&sn * 4, 4 * n), (&sm + 1, m + 1), (2.into(), 2), (4.into(), 4), (8.into(), 8)];
        let mut pool = vec![(sm.clone(), m), ((-3).into(), -3)];
        pool.extend([var(0, &sn), var(1, 4), var(2, &sn * 4), var(3, &sm + 1)].into_iter().zip(index));
        for _ in 0..8 {
            let (a, x) = pool[below(pool.len() as i64) as usize].clone();
            let (b, y) = pool[below(pool.len() as i64) as usize].clone();
            let (d, z) = divisors[below(6) as usize].clone();
            let (size, value) = match below(8) {
                0 => (&a - &b, x - y),
                1 | 2 => (&a * &d + &b, x * z + y),
                3 | 4 => (a.floor_div(&d), x.div_euclid(z)),
                5 => (a.modulo(&d), x.rem_euclid(z)),
                6 => (a.minimum(&b), x.min(y)),
                _ => (a.maximum(&b), x.max(y)),
            };
            let size = size.recombined();
            assert_eq!(size.eval_at(&sizes, &index), Some(value), "{size} from {a}, {b}, {d} at {sizes:?} {index:?}");
            assert!(!size.at_most(&b) || value <= y, "{size} <= {b} at {sizes:?} {index:?}");
            assert!(size.reach(&sizes) >= Some(value.abs()), "{size} at {sizes:?} {index:?}");
            pool.push((size, value));
        }
    }
}

#[test]
fn clamps_merge() {
    let size = |text: &str| text.parse::<Size>().unwrap();
    assert_eq!(size("max(max(n - 1, 0) - 1, 0)"), size("max(n - 2, 0)"));
    assert_eq!(size("min(min(n, 9) + 1, 5)"), size("min(n + 1, 5)"));
    assert_eq!(size("min(max(min(n, 9) - 1, 0), 5)"), size("max(min(n - 1, 5), 0)"));
}

/// Whatever is concluded from a random assumption must hold at every size where that does.
#[test]
fn ranges_agree_with_arithmetic() {
    let mut state = 1u64;
    let mut below = |limit: usize| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 33) as usize % limit
    };
    let mut implications = 0;
    for _ in 0..600 {
        let mut pool = vec![Size::symbol("n"), Size::symbol("m"), Size::symbol("n") - 2];
        for _ in 0..6 {
            let a = &pool[below(pool.len())];
            let b = &pool[below(pool.len())];
            let number = Size::from(below(4));
            let all =
                [a - b, a * b, a * 2 - &number, a.floor_div(&(&number + 1)), a.modulo(&(&number + 1)), a.minimum(b)];
            let all = [&all[..], &[a.maximum(b), a.minimum(&number), (a - 1).maximum(&number)]].concat();
            pool.push(all[below(all.len())].clone());
        }
        let [fact, a, b] = [(); 3].map(|()| &pool[below(pool.len())]);
        let mut ranges = Ranges::default();
        ranges.assume_nonnegative(&(fact - 1));
        let simplified = ranges.simplified(a);
        let implies = ranges.is_one_only_with(a, b);
        for (n, m) in (0..9).flat_map(|n| (0..5).map(move |m| (n, m))) {
            let sizes = Sizes::from([("n".into(), n), ("m".into(), m)]);
            let value = |size: &Size| size.eval(&sizes).unwrap();
            if value(fact) >= 1 {
                assert_eq!(value(&simplified), value(a), "{a} is not {simplified}, given {fact}, at {sizes:?}");
                assert!(!implies || value(a) != 1 || value(b) == 1, "{a} and {b}, given {fact}, at {sizes:?}");
                implications += usize::from(implies && value(a) == 1 && a != b);
            }
        }
    }
    assert!(implications > 100);
}
