//! The log that watched processes share.

use std::sync::atomic::AtomicU64;

use curail_protocol::Log;
use curail_protocol::LogSection::*;

#[test]
fn a_full_log_counts_the_findings_that_it_loses() {
    let words: Vec<_> = (0..Log::size_for(1) / 8).map(|_| AtomicU64::new(0)).collect();
    let (log, text) = (Log(&words), vec![7; (1 << 20) + 3]);
    assert!(log.append(Timeline, 1, 0, &text).is_none() && log.lost() == 0);
    let kept = (0..30).filter(|_| log.append(Findings, 1, 2, &text).is_some()).count();
    assert_eq!((kept, log.lost()), (23, 7));
    assert_eq!(log.records(Findings).filter(|record| record.text == text).count(), kept);
}
