//! Counters, gauges and histograms, shown in Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::time::Duration;

use parking_lot::Mutex;

/// Histogram bounds in seconds: from a small commit on a fast disk to a large load.
const BUCKETS: [f64; 9] = [0.005, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 60.0, 600.0];

type Labels<'a> = &'a [(&'a str, &'a str)];

/// The series of one metric, by their labels' names and values.
type Family = BTreeMap<Vec<(String, String)>, Series>;

#[derive(Default)]
pub struct Metrics {
    families: Mutex<BTreeMap<&'static str, Family>>,
}

enum Series {
    Counter(u64),
    Gauge(f64),
    Histogram { buckets: [u64; BUCKETS.len()], count: u64, sum: f64 },
}

impl Metrics {
    pub fn add(&self, name: &'static str, labels: Labels, amount: u64) {
        self.update(name, labels, Series::Counter(0), |series| {
            if let Series::Counter(count) = series {
                *count += amount;
            }
        });
    }

    pub fn set(&self, name: &'static str, labels: Labels, value: f64) {
        self.update(name, labels, Series::Gauge(0.0), |series| *series = Series::Gauge(value));
    }

    pub fn observe(&self, name: &'static str, labels: Labels, took: Duration) {
        let seconds = took.as_secs_f64();
        let empty = Series::Histogram { buckets: Default::default(), count: 0, sum: 0.0 };
        self.update(name, labels, empty, |series| {
            if let Series::Histogram { buckets, count, sum } = series {
                for (bucket, bound) in buckets.iter_mut().zip(BUCKETS) {
                    *bucket += u64::from(seconds <= bound);
                }
                *count += 1;
                *sum += seconds;
            }
        });
    }

    /// The total over all labels; for a histogram, of the observed seconds.
    pub fn get(&self, name: &str) -> f64 {
        let families = self.families.lock();
        let all = families.get(name).into_iter().flat_map(BTreeMap::values);
        all.fold(0.0, |total, series| match series {
            Series::Counter(count) => total + *count as f64,
            Series::Gauge(value) | Series::Histogram { sum: value, .. } => total + value,
        })
    }

    /// How many times a histogram was observed, over all labels.
    pub fn observations(&self, name: &str) -> u64 {
        let families = self.families.lock();
        let all = families.get(name).into_iter().flat_map(BTreeMap::values);
        all.map(|series| if let Series::Histogram { count, .. } = series { *count } else { 0 })
            .sum()
    }

    pub fn render(&self) -> String {
        self.render_tables(&|_| true)
    }

    /// Leaves out each series that has the label `table`, unless `shows` accepts its value.
    pub fn render_tables(&self, shows: &dyn Fn(&str) -> bool) -> String {
        let escape =
            |text: &str| text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        let mut text = String::new();
        for (name, family) in self.families.lock().iter() {
            let kind = match family.values().next() {
                Some(Series::Counter(_)) => "counter",
                Some(Series::Histogram { .. }) => "histogram",
                _ => "gauge",
            };
            let _ = writeln!(text, "# TYPE tarnfs_{name} {kind}");
            for (labels, series) in family {
                if labels.iter().all(|(key, value)| key != "table" || shows(value)) {
                    let pairs = labels.iter().map(|(key, it)| format!("{key}=\"{}\"", escape(it)));
                    series.render(name, &pairs.collect::<Vec<_>>().join(","), &mut text);
                }
            }
        }
        text
    }

    fn update(
        &self,
        name: &'static str,
        labels: Labels,
        empty: Series,
        change: impl FnOnce(&mut Series),
    ) {
        let labels = labels.iter().map(|(key, value)| ((*key).into(), (*value).into())).collect();
        change(self.families.lock().entry(name).or_default().entry(labels).or_insert(empty));
    }
}

impl Series {
    fn render(&self, name: &str, labels: &str, text: &mut String) {
        let mut line = |suffix: &str, extra: &str, value: f64| {
            let labels = [labels, extra].join(",");
            let _ = match labels.trim_matches(',') {
                "" => writeln!(text, "tarnfs_{name}{suffix} {value}"),
                labels => writeln!(text, "tarnfs_{name}{suffix}{{{labels}}} {value}"),
            };
        };
        match self {
            Self::Counter(count) => line("", "", *count as f64),
            Self::Gauge(value) => line("", "", *value),
            Self::Histogram { buckets, count, sum } => {
                for (bucket, bound) in buckets.iter().zip(BUCKETS) {
                    line("_bucket", &format!("le=\"{bound}\""), *bucket as f64);
                }
                line("_bucket", "le=\"+Inf\"", *count as f64);
                line("_sum", "", *sum);
                line("_count", "", *count as f64);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_stays_text_and_buckets_accumulate() {
        let metrics = Metrics::default();
        metrics.add("refusals_total", &[("table", "a\"}\nb")], 2);
        metrics.observe("commit_seconds", &[], Duration::from_millis(50));
        let text = metrics.render();
        assert!(text.contains(r#"tarnfs_refusals_total{table="a\"}\nb"} 2"#), "{text}");
        assert!(text.contains("tarnfs_commit_seconds_bucket{le=\"0.025\"} 0\n"), "{text}");
        assert!(text.contains("tarnfs_commit_seconds_bucket{le=\"600\"} 1\n"), "{text}");
    }
}
