//! The `curail` command, and folders for its files.

use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{env, fs};

use crate::program;

/// The command, which lies beside the test or one folder up.
pub fn curail() -> Command {
    let test = env::current_exe().unwrap();
    let name = format!("curail{}", env::consts::EXE_SUFFIX);
    let mut candidates = test.ancestors().skip(1).take(2).map(|folder| folder.join(&name));
    program(candidates.find(|path| path.is_file()).expect("the curail command is built"))
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

/// A folder that is removed when dropped.
pub struct Scratch(PathBuf);

impl Scratch {
    pub fn new(name: &str) -> Self {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        let (process, serial) = (std::process::id(), NEXT.fetch_add(1, Ordering::Relaxed));
        let folder = env::temp_dir().join(format!("curail-{name}-{process}-{serial}"));
        fs::create_dir_all(&folder).unwrap();
        Self(folder)
    }

    pub fn join(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}
