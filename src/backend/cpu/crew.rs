//! Rayon threads that help with scans where torch has no team to lend.
//!
//! Rayon's queue allocates as jobs pass through it, and a clean scan must not. So the threads of
//! a pool of our own are each given one endless job: to sleep until there is a scan to help with.

use std::num::NonZeroUsize;
use std::sync::{Condvar, Mutex, MutexGuard, OnceLock, PoisonError};

use super::team::Work;
use crate::support::parallel;

#[derive(Default)]
pub(crate) struct Crew {
    board: Mutex<Board>,
    posted: Condvar,
    finished: Condvar,
}

#[derive(Default)]
struct Board {
    work: Option<Work<'static>>,
    /// Counts postings, so that a thread takes each at most once.
    round: u64,
    /// The threads that are inside `work`.
    busy: usize,
    /// How many more may take it.
    wanted: usize,
    /// The threads that have started.
    helpers: usize,
}

impl Crew {
    /// The process's crew, unless rayon is set to one thread or no more can be started.
    pub fn get() -> Option<&'static Self> {
        static CREW: OnceLock<Option<&Crew>> = OnceLock::new();
        *CREW.get_or_init(|| Self::start(parallel::threads() - 1))
    }

    /// Starts this many threads, which never end.
    pub(super) fn start(helpers: usize) -> Option<&'static Self> {
        let builder = rayon::ThreadPoolBuilder::new().thread_name(|i| format!("bitmend-scan-{i}"));
        let pool = builder.num_threads(NonZeroUsize::new(helpers)?.get()).build().ok()?;
        let crew: &Self = Box::leak(Box::default());
        pool.spawn_broadcast(|_| crew.serve());
        // Waiting for each thread to start keeps its start-up allocations out of the first scan.
        drop(crew.finished.wait_while(crew.board(), |board| board.helpers < helpers));
        Some(crew)
    }

    fn board(&self) -> MutexGuard<'_, Board> {
        self.board.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn serve(&self) {
        let (mut board, mut served) = (self.board(), 0);
        board.helpers += 1;
        self.finished.notify_all();
        loop {
            match board.work {
                Some(work) if board.round != served && board.wanted > 0 => {
                    board.wanted -= 1;
                    (served, board.busy) = (board.round, board.busy + 1);
                    drop(board);
                    work();
                    board = self.board();
                    board.busy -= 1;
                    self.finished.notify_all();
                }
                _ => board = self.posted.wait(board).unwrap_or_else(PoisonError::into_inner),
            }
        }
    }

    /// Calls `work` here, and on up to `helpers` of the crew's threads that wake before that call
    /// returns. While the crew helps another scan, the caller works alone.
    pub fn run(&self, work: Work, helpers: usize) {
        /// Takes the work down and waits for those inside it, even if the caller's share panics.
        struct Posting<'a>(&'a Crew);

        impl Drop for Posting<'_> {
            fn drop(&mut self) {
                let mut board = self.0.board();
                board.work = None;
                let round = board.round;
                drop(
                    self.0
                        .finished
                        .wait_while(board, |board| board.busy > 0 && board.round == round),
                );
            }
        }

        let mut board = self.board();
        let _posting = (board.work.is_none() && board.busy == 0).then(|| {
            // SAFETY: the posting outlives every use of `work` by the crew, and `work` outlives it.
            board.work = Some(unsafe { std::mem::transmute::<Work, Work<'static>>(work) });
            board.round += 1;
            board.wanted = helpers;
            if helpers < board.helpers {
                (0..helpers).for_each(|_| self.posted.notify_one());
            } else {
                self.posted.notify_all();
            }
            Posting(self)
        });
        drop(board);
        work();
    }
}
