//! Estimates with confidence intervals, for campaigns and benchmarks.

use serde::Serialize;
use statrs::distribution::{ContinuousCDF, Normal, StudentsT};

/// An estimate, and the ends of its two-sided confidence interval.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Estimate {
    /// The estimate itself.
    pub value: f64,
    /// The lower end.
    pub low: f64,
    /// The upper end. It is infinite, which JSON spells `null`, for the mean time of one trial.
    pub high: f64,
}

fn z(confidence: f64) -> f64 {
    Normal::standard().inverse_cdf(0.5 + confidence / 2.0)
}

/// The trials after which any rate is known to within `margin`.
pub(crate) fn trials_for(margin: f64, confidence: f64) -> u64 {
    (z(confidence) / (2.0 * margin)).powi(2).ceil() as u64
}

impl Estimate {
    /// Wilson's score interval for a rate seen in `trials` independent trials.
    pub(crate) fn rate(rate: f64, trials: f64, confidence: f64) -> Self {
        let pull = z(confidence).powi(2) / trials;
        let centre = (rate + pull / 2.0) / (1.0 + pull);
        let half = (pull * rate * (1.0 - rate) + pull * pull / 4.0).sqrt() / (1.0 + pull);
        let low = if rate == 0.0 { 0.0 } else { centre - half };
        Self { value: rate, low, high: if rate == 1.0 { 1.0 } else { centre + half } }
    }

    /// The mean of each trial's share of some inputs. Faults spoil all inputs at once or none, so
    /// the spread in a few trials says little, and the interval is as wide as for a rate.
    pub(crate) fn mean_share(counts: &[u64], inputs: u64, confidence: f64) -> Self {
        let (sum, trials) =
            (counts.iter().map(|&count| count as f64).sum::<f64>(), counts.len() as f64);
        Self::rate(sum / (trials * inputs as f64), trials, confidence)
    }

    /// Student's interval for the mean of some times.
    pub(crate) fn mean_time(samples: &[f64], confidence: f64) -> Option<Self> {
        samples.first()?;
        let count = samples.len() as f64;
        let value = samples.iter().sum::<f64>() / count;
        let squares: f64 = samples.iter().map(|sample| (sample - value).powi(2)).sum();
        let half = StudentsT::new(0.0, 1.0, count - 1.0).map_or(f64::INFINITY, |t| {
            t.inverse_cdf(0.5 + confidence / 2.0) * (squares / (count - 1.0) / count).sqrt()
        });
        Some(Self { value, low: (value - half).max(0.0), high: value + half })
    }

    /// The median, between the order statistics that hold it with at least this confidence,
    /// whatever the distribution. With too few samples for that, the interval is infinite.
    #[cfg(feature = "cli")]
    pub(crate) fn median(samples: &[f64], confidence: f64) -> Self {
        use statrs::distribution::{Binomial, DiscreteCDF};
        let mut sorted = samples.to_vec();
        sorted.sort_by(f64::total_cmp);
        let count = sorted.len();
        let value = sorted[(count - 1) / 2].midpoint(sorted[count / 2]);
        let below = Binomial::new(0.5, count as u64).expect("a half is a probability");
        let tail = (1.0 - confidence) / 2.0;
        match (0..count).take_while(|&rank| below.cdf(rank as u64) <= tail).last() {
            Some(rank) => Self { value, low: sorted[rank], high: sorted[count - 1 - rank] },
            None => Self { value, low: f64::NEG_INFINITY, high: f64::INFINITY },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn assert_near(estimate: Estimate, expected: [f64; 3]) {
        let found = [estimate.value, estimate.low, estimate.high];
        assert!(found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-4), "{found:?}");
    }

    // The expected values are SciPy's: binomtest(k, n).proportion_ci(method="wilson"), t.interval.
    #[test]
    fn intervals_agree_with_scipy() {
        assert_near(Estimate::rate(81.0 / 263.0, 263.0, 0.95), [0.3080, 0.2553, 0.3662]);
        assert_near(Estimate::rate(0.0, 20.0, 0.95), [0.0, 0.0, 0.1611]);
        assert_near(Estimate::rate(1.0, 29.0, 0.99), [1.0, 0.8138, 1.0]);
        let mean = Estimate::mean_time(&[2.0, 4.0, 4.0, 5.0, 7.0], 0.95);
        assert_near(mean.unwrap(), [4.4, 2.1444, 6.6556]);
        assert!(Estimate::mean_time(&[3.0], 0.95).unwrap().high.is_infinite());
        assert_eq!([trials_for(0.01, 0.95), trials_for(0.05, 0.99)], [9604, 664]);
    }

    #[test]
    fn one_wrong_answer_does_not_lower_the_bound_on_wrong_answers() {
        let mut changed = [0; 100];
        let none = Estimate::mean_share(&changed, 200, 0.95);
        changed[0] = 1;
        let one = Estimate::mean_share(&changed, 200, 0.95);
        assert_near(none, [0.0, 0.0, 0.0370]);
        assert!(one.value == 1.0 / 20_000.0 && one.high > none.high);
    }

    #[cfg(feature = "cli")]
    #[test]
    fn the_median_of_twenty_lies_between_the_sixth_and_the_fifteenth() {
        let samples: Vec<f64> = (1..=20).rev().map(f64::from).collect();
        assert_near(Estimate::median(&samples, 0.95), [10.5, 6.0, 15.0]);
        assert!(Estimate::median(&samples[..5], 0.95).high.is_infinite());
    }
}
