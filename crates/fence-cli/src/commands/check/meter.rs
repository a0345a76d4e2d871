//! A line on the terminal that shows how much has been read.

use crate::offline::Progress;
use parking_lot::{Mutex, MutexGuard};
use std::io::IsTerminal;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

const PAUSE: Duration = Duration::from_millis(200);
const ERASE_LINE: &str = "\r\x1b[K";

pub struct Meter {
    is_shown: Arc<Mutex<bool>>,
    painter: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

impl Meter {
    pub fn start(progress: &Arc<Progress>) -> Self {
        let is_shown = Arc::new(Mutex::new(false));
        let painter = std::io::stderr().is_terminal().then(|| {
            let (stop, stopped) = mpsc::channel();
            let (progress, is_shown) = (progress.clone(), is_shown.clone());
            let paint = move || {
                while stopped.recv_timeout(PAUSE) == Err(mpsc::RecvTimeoutError::Timeout) {
                    let mut is_shown = is_shown.lock();
                    eprint!("{ERASE_LINE}fence: {}", describe(&progress));
                    *is_shown = true;
                }
            };
            (stop, std::thread::spawn(paint))
        });
        Self { is_shown, painter }
    }

    /// Takes the line away for as long as the guard lives.
    pub fn clear(&self) -> MutexGuard<'_, bool> {
        let mut is_shown = self.is_shown.lock();
        if std::mem::take(&mut *is_shown) {
            eprint!("{ERASE_LINE}");
        }
        is_shown
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        if let Some((stop, painter)) = self.painter.take() {
            drop(stop);
            let _ = painter.join();
        }
        drop(self.clear());
    }
}

fn describe(progress: &Progress) -> String {
    let (done, total) = (progress.done.load(Relaxed), progress.total.load(Relaxed));
    let megabytes = |bytes: u64| bytes as f64 / 1e6;
    match (done * 100).checked_div(total).filter(|_| done <= total) {
        Some(percent) => {
            format!("read {:.1} of {:.1} MB, {percent}%", megabytes(done), megabytes(total))
        }
        None => format!("read {:.1} MB", megabytes(done)),
    }
}
