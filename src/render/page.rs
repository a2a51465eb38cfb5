//! One HTML page that needs no other file and runs no script.

use super::figures::{Figure, HEAT_MAP};
use super::summary;
use crate::campaign::Rates;
use crate::campaign::store::Results;
use crate::text::printable;

/// The columns of the summary that the page gives under its counts instead.
const SILENT_TRIALS: usize = 9;
const FIRST_OUTCOME: usize = 3;

fn escape(text: &str) -> String {
    printable(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

/// `figures` has one list for each campaign.
pub(super) fn html(campaigns: &[Results], figures: &[Vec<Figure>]) -> String {
    let sections: String = campaigns.iter().zip(figures).map(|(c, f)| section(c, f)).collect();
    include_str!("page.html").replacen("<!-- campaigns -->", &sections, 1)
}

fn section(results: &Results, figures: &[Figure]) -> String {
    let mut html = format!("<h2>{}</h2>\n", escape(&summary::name(results)));
    html += &format!("<p>{}</p>\n", escape(&summary::sentences(results).join(" ")));
    let (maps, plots): (Vec<_>, Vec<_>) = figures.iter().partition(|f| f.name == HEAT_MAP);
    html += &gallery(&plots);
    html += &table(results);
    html += &gallery(&maps);
    if maps.is_empty() {
        html += "<p>There is no heat map, since no trial flipped exactly one bit. For a full one, \
                 use the fault <code>flips=1,bits=0..31,tensors=each</code>.</p>\n";
    }

    let manifest = &results.manifest;
    let (plan, workload) = (&manifest.plan, &manifest.workload);
    let facts = [
        ("faults", plan.faults.join("; ")),
        ("guard", format!("threshold {}, on_failure {}", plan.threshold, plan.on_failure)),
        ("weights hash", manifest.weights_hash.clone()),
        ("data hash", workload.data_hash.clone()),
        ("Bitmend", manifest.bitmend.clone()),
    ];
    let unreadable = workload.unreadable.iter().map(|image| ("left out", image.clone()));
    let fact =
        |(name, text): (&str, String)| format!("<dt>{name}</dt><dd>{}</dd>\n", escape(&text));
    html + &format!(
        "<dl>\n{}</dl>\n",
        facts.into_iter().chain(unreadable).map(fact).collect::<String>()
    )
}

fn gallery(figures: &[&Figure]) -> String {
    let figure = |f: &&Figure| format!("<figure class=\"{}\">{}</figure>\n", f.name, f.svg);
    format!("<div class=\"figures\">\n{}</div>\n", figures.iter().map(figure).collect::<String>())
}

fn table(results: &Results) -> String {
    let mut header = summary::HEADER.map(|name| format!("<th>{name}</th>")).to_vec();
    header.remove(SILENT_TRIALS);
    let mut html =
        format!("<div class=\"scroll\"><table>\n<thead><tr>{}</tr></thead>\n", header.concat());
    let mut last_fault = String::new();
    for tally in results.tallies() {
        let mut cells: Vec<_> = summary::cells(&tally).iter().map(|cell| escape(cell)).collect();
        cells.remove(SILENT_TRIALS);
        let Rates { fault_free, corrected, detected, masked, silent } = &tally.rates;
        let rates = [fault_free, corrected, detected, masked, silent];
        for (cell, rate) in cells[FIRST_OUTCOME..].iter_mut().zip(rates) {
            *cell += &format!("<small>{}</small>", summary::share(rate));
        }
        let first = if tally.fault == last_fault { "" } else { "first" };
        let silent = if tally.silent > 0 { " silent" } else { "" };
        html +=
            &format!("<tr class=\"{first}{silent}\"><td>{}</td></tr>\n", cells.join("</td><td>"));
        last_fault = tally.fault;
    }
    html + "</table></div>\n"
}
