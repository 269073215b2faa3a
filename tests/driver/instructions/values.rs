//! The inputs of the cases: the corner values of each type, and numbers that only look random.
//!
//! The saved answers are to these very inputs, so a change here needs a new run on a GPU.

/// A type of PTX, or one of `count`, `index`, `angle`, and the coordinates `x` and `n`.
pub struct Kind(pub String);

pub fn scramble(seed: u64) -> u64 {
    let mixed = [30, 27].iter().fold(seed.wrapping_add(0x9e37_79b9_7f4a_7c15), |x, shift| {
        (x ^ x >> shift).wrapping_mul(0xbf58_476d_1ce4_e5b9)
    });
    mixed ^ mixed >> 31
}

impl Kind {
    pub fn is_predicate(&self) -> bool {
        self.0 == "pred"
    }

    pub fn bits(&self) -> u32 {
        self.0.trim_start_matches(char::is_alphabetic).parse().unwrap_or(32)
    }

    /// The widths of a floating-point number's exponent and fraction. A pair has two such numbers.
    fn format(&self) -> Option<(u32, u32)> {
        match self.0.trim_end_matches("x2") {
            "f16" => Some((5, 10)),
            "bf16" => Some((8, 7)),
            "f32" => Some((8, 23)),
            "f64" => Some((11, 52)),
            _ => None,
        }
    }

    fn corners(&self) -> Vec<u64> {
        let Some((exponent, fraction)) = self.format() else {
            let top = 1_u64 << (self.bits() - 1);
            return vec![
                0,
                1,
                u64::MAX,
                top,
                top - 1,
                2,
                top + 1,
                u64::MAX - 1,
                127,
                128,
                255,
                256,
                0x7fff,
                0x8000,
                0xffff,
                (1 << 24) + 1,
                (1 << 53) + 1,
            ];
        };
        let (step, sign) = (1_u64 << fraction, 1_u64 << (exponent + fraction));
        let (one, infinity) = (((1 << (exponent - 1)) - 1) * step, sign - step);
        let power = |exponent: u64| (one + exponent * step).min(infinity - step);
        let halves = [one - step, one + step / 2, one + step + step / 4];
        let mut corners = vec![
            0,
            one,
            infinity,
            1,
            step,
            infinity - 1,
            sign - 1,
            step - 1,
            one + 1,
            one - 1,
            infinity + 1,
        ];
        corners.extend(halves.into_iter().chain(
            [7, 8, 15, 16, 31, 32, 63, 64].into_iter().flat_map(|at| [power(at), power(at) - 1]),
        ));
        corners.iter().flat_map(|&value| [value, value | sign]).collect()
    }

    /// The input at `place` of `count`, for a thread. The first 256 threads get combinations of corner values.
    pub fn input(&self, thread: u64, place: u32, count: u32) -> u64 {
        let random = scramble(thread << 8 | u64::from(place));
        let between = |least: f32, most: f32| {
            u64::from((least + (most - least) * (random >> 48) as f32 / 65536.0).to_bits())
        };
        match self.0.as_str() {
            "pred" => random & 1,
            "count" => [
                random % 34,
                random % 34,
                random % 70,
                [255, 256, u32::MAX.into()][random as usize % 3],
            ][(random >> 62) as usize],
            "index" => (random % 20).wrapping_sub(3),
            "angle" => between(-3.1, 3.1),
            "x" if thread.is_multiple_of(4) => {
                u64::from(((random % 40) as f32 / 2.0 - 3.0).to_bits())
            }
            "x" => between(-2.0, 15.0),
            "n" => between(-1.5, 2.5),
            name if name.ends_with("x2") => {
                self.number(thread, place, count) & 0xffff
                    | self.number(511 - thread, place, count) << 16
            }
            _ => self.number(thread, place, count),
        }
    }

    fn number(&self, thread: u64, place: u32, count: u32) -> u64 {
        let (corners, random) = (self.corners(), scramble(thread << 8 | u64::from(place)));
        let choices = [corners.len() as u64, 16, 6, 4][count as usize - 1];
        if thread < choices.pow(count) {
            return corners[(thread / choices.pow(place) % choices) as usize];
        }
        match (self.format(), random >> 61) {
            (_, 0) => corners[random as usize % corners.len()],
            // Numbers of a similar size cancel and round in the most ways. Some are halfway cases of a narrower type.
            (Some((exponent, fraction)), choice @ 2..) => {
                let near_one = ((1 << (exponent - 1)) - 4 + random % 13) << fraction;
                let digits = scramble(random) & ((1 << fraction) - 1);
                let dropped = if choice < 4 { (random >> 8) % u64::from(fraction) } else { 0 };
                near_one
                    | digits >> dropped << dropped
                    | (random >> 20 & 1) << (exponent + fraction)
            }
            (None, 1..4) => (scramble(random) as i64 >> (random % 64)) as u64,
            _ => scramble(random),
        }
    }

    /// Whether two results are as near as `tolerance` asks.
    pub fn agree(&self, results: [u64; 2], tolerance: Option<(f64, f64)>) -> bool {
        let (Some((ulps, absolute)), Some((exponent, fraction))) = (tolerance, self.format())
        else {
            return results[0] == results[1];
        };
        let (sign, step) = (1_u64 << (exponent + fraction), 1_u64 << fraction);
        let value = |bits: u64| {
            let scale = ((bits & (sign - 1)) / step).max(1);
            let magnitude = ((bits & (sign - 1)) - (scale - 1) * step) as f64 / step as f64
                * 2_f64.powi(scale as i32 + 1 - (1 << (exponent - 1)));
            if bits & sign == 0 { magnitude } else { -magnitude }
        };
        (0..self.bits()).step_by((1 + exponent + fraction) as usize).all(|shift| {
            let [a, b] = results.map(|result| result >> shift & (sign | (sign - 1)));
            match [a, b].map(|bits| bits & (sign - 1) > sign - step) {
                [false, false] => {
                    a.abs_diff(b) as f64 <= ulps
                        || absolute > 0.0 && (value(a) - value(b)).abs() <= absolute
                }
                are_nans => are_nans == [true; 2],
            }
        })
    }
}
