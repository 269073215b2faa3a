//! The whole report, as text and as data.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use crate::explain;
use crate::text::{count, plain, wrap};
use curail_protocol::{Counter, Guess, Observed};
use serde::Serialize;

use crate::run::Options;
use crate::run::coverage::{Coverage, Losses};
use crate::run::finding::{Describer, Finding};
use crate::run::method::{Method, MethodName, Plan};
use crate::run::process::Process;
use crate::run::suppress::Suppressions;
use crate::run::symbols::Symbols;

/// The text has this many findings in full. The data has them all.
const MOST_PRINTED: usize = 20;
const MOST_DOUBTFUL_PRINTED: usize = 5;

#[derive(Serialize)]
pub struct Report {
    pub command: Vec<String>,
    exit_code: Option<i32>,
    signal: Option<i32>,
    method: Method,
    races: usize,
    misuses: usize,
    pub findings: Vec<Finding>,
    suppressed: usize,
    /// Unordered pairs that are not sure enough to be called races.
    pub doubtful: Vec<Finding>,
    #[serde(flatten)]
    pub coverage: Coverage,
    overlap: Option<explain::Report>,
    notes: Vec<String>,
}

impl Report {
    pub fn new(
        (options, plan): (&Options, &Plan),
        status: ExitStatus,
        (processes, losses): (&[Process], &Losses),
        timeline: Option<&[u8]>,
        suppressions: &Suppressions,
        symbols: &mut Symbols,
    ) -> Self {
        let mut all = Vec::new();
        for process in processes {
            for (observed, count) in &process.findings {
                let guess = if let Observed::Race { guess, .. } = observed { *guess } else { None };
                let mut describer = Describer { process, symbols };
                if !describer.is_deliberate(observed)
                    && !describer.follows_from_declaration(observed)
                {
                    all.push((guess, describer.finding(observed, *count)));
                }
            }
        }
        let (mut findings, mut doubtful, mut suppressed) = (Vec::new(), Vec::new(), 0);
        for (guess, finding) in folded(all) {
            match (guess.is_some_and(Guess::is_doubtful), suppressions.cover(&finding)) {
                (false, false) => findings.push(finding),
                (false, true) => suppressed += 1,
                (true, false) => doubtful.push(finding),
                (true, true) => {}
            }
        }
        let method = Method::of(processes, plan);
        let explained = timeline.map(|file| {
            let file = serde_json::from_slice(file).map_err(|why| why.to_string())?;
            explain::explain(file, None, false)
        });
        let has_work = processes.iter().any(|process| process.count(Counter::TimingsBegun) > 0);
        let is_slowed = processes.iter().any(|process| process.count(Counter::ManagedReplaced) > 0);
        let notes = [
            match &explained {
                _ if method.name == MethodName::Exact => Some("An exact run gives no advice on speed, because recording slows kernels. For advice, use --fast or --trace FILE.".into()),
                _ if !options.is_fast() => Some("This run was not timed. For advice on speed, use --fast or --trace FILE.".into()),
                None => Some("The run was too long to time unasked. To see why its streams do not overlap, add --trace FILE.".into()),
                Some(Err(why)) => Some(format!("The timeline cannot be explained: {why}.")),
                Some(Ok(_)) => None,
            },
            is_slowed.then(|| "Pinned memory stood in for managed memory, so kernels that use it ran slower.".into()),
        ];
        let races = findings.iter().filter(|finding| finding.category == "race").count();
        Self {
            command: options.command.iter().map(|word| word.to_string_lossy().into()).collect(),
            exit_code: status.code(),
            signal: status.signal(),
            method,
            races,
            misuses: findings.len() - races,
            findings,
            suppressed,
            coverage: Coverage::of(processes, losses),
            doubtful,
            overlap: explained.and_then(Result::ok).filter(|_| has_work).map(|(report, _)| report),
            notes: notes.into_iter().flatten().collect(),
        }
    }

    /// Whether the program was checked, and nothing was found.
    pub fn is_clean(&self) -> bool {
        self.findings.is_empty() && self.coverage.incomplete.is_empty()
    }
}

/// Makes one of the findings that have the same lines of source, in whichever thread or process. It is
/// as sure as the surest of them.
fn folded(findings: Vec<(Option<Guess>, Finding)>) -> Vec<(Option<Guess>, Finding)> {
    let (mut distinct, mut indices) = (Vec::<(_, Finding)>::new(), HashMap::new());
    for (guess, finding) in findings {
        let mut sides: Vec<_> = finding
            .operations
            .iter()
            .map(|action| {
                (
                    action.place.clone(),
                    action.kernel.clone(),
                    action.stack.last().cloned(),
                    action.launch_place.clone(),
                )
            })
            .collect();
        // In a loop, each of two lines comes before the other.
        sides.sort();
        let kind = finding.title.trim_start_matches("Possible race").trim_start_matches("Race");
        let key = (kind.to_owned(), sides, finding.stacks.clone());
        let index = *indices.entry(key).or_insert(distinct.len());
        match distinct.get_mut(index) {
            Some(first) if guess < first.0 => {
                *first = (guess, Finding { count: first.1.count + finding.count, ..finding })
            }
            Some((_, first)) => first.count += finding.count,
            None => distinct.push((guess, finding)),
        }
    }
    // A comparison of bytes finds the same race that a fault or a watchpoint has found with its place.
    let is_unplaced = |it: &Finding| it.code == "cpu-race" && it.operations[1].place.is_unknown();
    let source = |it: &Finding| {
        (it.operations[0].place.clone(), it.memory.as_ref().map(|it| it.place.clone()))
    };
    let is_doubtful = |guess: Option<Guess>| guess.is_some_and(Guess::is_doubtful);
    let placed = distinct.iter().filter(|(_, it)| it.code == "cpu-race" && !is_unplaced(it));
    let placed: HashSet<_> = placed.map(|(guess, it)| (is_doubtful(*guess), source(it))).collect();
    distinct.retain(|(guess, it)| {
        !is_unplaced(it)
            || ![false, is_doubtful(*guess)]
                .iter()
                .any(|&doubt| placed.contains(&(doubt, source(it))))
    });
    distinct
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Coverage { checked, incomplete, blind_spots } = &self.coverage;
        let ending =
            self.signal.map(|signal| format!(", which signal {signal} ended")).unwrap_or_default();
        let (program, reasons) =
            (format!("{}{ending}", plain(&self.command[0])), incomplete.join(", and "));
        if !checked.has_work() && self.findings.is_empty() {
            let why = match checked.processes {
                0 => {
                    "It may not have used CUDA, or may be linked statically, be setuid, or open the driver by its full path."
                }
                _ => {
                    "It started the driver, but gave the GPU no work. CUDA may have failed to start in it."
                }
            };
            return writeln!(
                f,
                "curail: nothing was checked, as {reasons} in {program}\n{}",
                wrap("", why)
            );
        }
        let some =
            |number, noun| if number == 0 { format!("no {noun}") } else { count(number, noun) };
        let suppressed = if self.suppressed > 0 {
            format!(" ({} suppressed)", self.suppressed)
        } else {
            String::new()
        };
        let found = format!(
            "found {} and {}{suppressed}",
            some(self.races, "race"),
            some(self.misuses, "misuse")
        );
        let program = format!("{program} {}", self.method);
        match (incomplete.is_empty(), self.findings.is_empty()) {
            (true, _) => writeln!(f, "curail: {found} in {program}"),
            (false, false) => {
                writeln!(f, "curail: {found} in {program}; the check is incomplete, as {reasons}")
            }
            (false, true) => writeln!(
                f,
                "curail: the check is incomplete, as {reasons}; the rest showed nothing in {program}"
            ),
        }?;
        for (number, finding) in (1..).zip(&self.findings).take(MOST_PRINTED) {
            write!(f, "\n{number}. {finding}")?;
            if checked.processes > 1 {
                writeln!(f, "   Process: {}", plain(&finding.process))?;
            }
        }
        if self.findings.len() > MOST_PRINTED {
            writeln!(
                f,
                "\nThere are {} more, which --json FILE saves.",
                self.findings.len() - MOST_PRINTED
            )?;
        }
        if !self.doubtful.is_empty() {
            let pairs = count(self.doubtful.len(), "unordered pair");
            writeln!(f, "\nToo doubtful to count as races: {pairs}.")?;
            self.doubtful
                .iter()
                .take(MOST_DOUBTFUL_PRINTED)
                .try_for_each(|it| write!(f, "\n?  {it:#}"))?;
        }
        if self.doubtful.len() > MOST_DOUBTFUL_PRINTED {
            let rest = self.doubtful.len() - MOST_DOUBTFUL_PRINTED;
            writeln!(f, "\nThere are {rest} more, which --json FILE saves.")?;
        }
        if let Some(overlap) = self.overlap.as_ref().filter(|overlap| overlap.has_news()) {
            writeln!(f, "\n{}", overlap.to_string().trim_end())?;
        }
        writeln!(f, "\n{}", wrap("Checked:  ", &format!("{}.", checked.sentence())))?;
        blind_spots
            .iter()
            .try_for_each(|spot| writeln!(f, "{}", wrap("Not seen: ", &format!("{spot}."))))?;
        self.notes.iter().try_for_each(|note| writeln!(f, "{}", wrap("Note:     ", note)))
    }
}
