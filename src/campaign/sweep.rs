//! The fault language of campaigns: the injector's, with sweeps and with `worst=N`.

use crate::error::Result;
use crate::fault::Fault;
use crate::fault::parse::{bytes, refuse};

/// More faults than this are a typing error.
const MAX_FAULTS: usize = 100_000;

/// One fault of a campaign.
#[derive(Debug, Clone)]
pub(super) struct Cell {
    pub text: String,
    /// For `worst=N`, this holds only the qualifiers.
    pub fault: Fault,
    pub worst: Option<Worst>,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Worst {
    pub count: usize,
    /// Whether `tensors=` takes the place of the first layers.
    pub names_tensors: bool,
}

/// The faults that `text` stands for, in a model with these float tensors.
pub(super) fn expand(text: &str, tensors: &[&str]) -> Result<Vec<Cell>> {
    let mut faults: Vec<Vec<(String, String)>> = vec![Vec::new()];
    for part in text.split(',').map(str::trim).filter(|part| !part.is_empty()) {
        let (key, value) = part.split_once('=').unwrap_or((part, ""));
        let key = key.trim().to_ascii_lowercase();
        let values = values(&key, value.trim(), tensors).map_err(|why| refuse(text, why))?;
        if faults.len() * values.len() > MAX_FAULTS {
            return Err(refuse(
                text,
                format!("that is a sweep over more than {MAX_FAULTS} faults"),
            ));
        }
        let extended = |parts: &Vec<_>, value: &String| {
            parts.iter().cloned().chain([(key.clone(), value.clone())]).collect()
        };
        faults = faults.iter().flat_map(|p| values.iter().map(|v| extended(p, v))).collect();
    }
    faults.iter().map(|parts| cell(parts)).collect()
}

fn cell(parts: &[(String, String)]) -> Result<Cell> {
    let text = parts.iter().map(|(key, value)| format!("{key}={value}"));
    let text = text.collect::<Vec<_>>().join(",");
    let given = |wanted: &str| parts.iter().find(|(key, _)| key == wanted).map(|(_, value)| value);
    let Some(count) = given("worst") else {
        return Ok(Cell { fault: text.parse()?, text, worst: None });
    };
    let count = count.parse().map_err(|_| refuse(&text, "worst takes a whole number"))?;
    if given("stuck").is_some() {
        return Err(refuse(&text, "worst flips bits, so it takes no stuck="));
    }
    let bits = if given("bits").is_some() { "" } else { ",bits=sign" };
    let fault = (text.replacen("worst=", "flips=", 1) + bits).parse()?;
    Ok(Cell {
        fault,
        worst: Some(Worst { count, names_tensors: given("tensors").is_some() }),
        text,
    })
}

/// The values that one word of a fault sweeps over.
fn values(key: &str, value: &str, tensors: &[&str]) -> Result<Vec<String>, String> {
    if key == "tensors" && (value == "each" || value.starts_with("each:")) {
        let pattern = value.strip_prefix("each:").unwrap_or("*");
        let filter: Result<Fault> = format!("flips=0,tensors={pattern}").parse();
        let filter = filter.map_err(|_| "each: takes a name pattern, such as each:layer1.*")?;
        let chosen = tensors.iter().filter(|name| filter.may_strike(name));
        return Ok(chosen.map(|&name| name.to_owned()).collect());
    }
    let Some((first, last)) = value.split_once("..").filter(|_| !matches!(key, "at" | "tensors"))
    else {
        return Ok(vec![value.to_owned()]);
    };
    let (first, last) = (first.trim(), last.trim());
    let (sweep, example) = match key {
        "ber" => (decades_of_rates(first, last), "1e-9..1e-4"),
        "bits" => (each_bit(first, last), "0..31"),
        _ => (decades(first, last), "1..1000"),
    };
    sweep.filter(|values| !values.is_empty()).ok_or(format!(
        "a sweep goes from a smaller value to a larger one, such as {key}={example}"
    ))
}

fn decades_of_rates(first: &str, last: &str) -> Option<Vec<String>> {
    let rate = |text: &str| text.parse().ok().filter(|&rate: &f64| rate > 0.0 && rate <= 1.0);
    // Counting in the exponent keeps 3e-7 from becoming 3.0000000000000004e-7.
    let (first, last) = (format!("{:e}", rate(first)?), rate(last)?);
    let (mantissa, exponent) = first.split_once('e')?;
    let rates = (exponent.parse::<i32>().ok()?..).map(|exponent| format!("{mantissa}e{exponent}"));
    Some(rates.take_while(|text| rate(text).is_some_and(|rate| rate <= last)).collect())
}

fn each_bit(first: &str, last: &str) -> Option<Vec<String>> {
    Some((first.parse::<u8>().ok()?..=last.parse().ok()?).map(|bit| bit.to_string()).collect())
}

fn decades(first: &str, last: &str) -> Option<Vec<String>> {
    let (first, last) = (bytes(first).filter(|&first| first > 0), bytes(last)?);
    let counts = std::iter::successors(first, |count| count.checked_mul(10));
    Some(counts.take_while(|&count| count <= last).map(|count| count.to_string()).collect())
}

#[cfg(test)]
mod tests {
    use super::expand;

    fn texts(text: &str) -> Vec<String> {
        let cells = expand(text, &["a.weight", "a.bias", "b.weight"]).unwrap();
        cells.into_iter().map(|cell| cell.text).collect()
    }

    #[test]
    fn sweeps_multiply() {
        assert_eq!(texts("BER = 3e-7 .. 0.0001"), ["ber=3e-7", "ber=3e-6", "ber=3e-5"]);
        assert_eq!(texts("ber=1e-9..1e-4").len(), 6);
        assert_eq!(texts("worst=1..100"), ["worst=1", "worst=10", "worst=100"]);
        assert_eq!(texts("flips=1,bits=23-30"), ["flips=1,bits=23-30"]);
        assert_eq!(
            texts("flips=1,bits=30..31,tensors=each:*.weight"),
            ["30,tensors=a", "30,tensors=b", "31,tensors=a", "31,tensors=b"]
                .map(|rest| format!("flips=1,bits={rest}.weight"))
        );
    }

    #[test]
    fn a_sweep_that_goes_nowhere_is_refused() {
        for text in ["ber=1e-4..1e-9", "ber=0..1", "flips=0..9", "flips=1,bits=9..x", "worst=a", ""]
        {
            assert!(expand(text, &[]).unwrap_err().to_string().starts_with("bad fault"), "{text}");
        }
    }
}
