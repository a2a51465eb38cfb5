//! Rayon threads that help with scans where torch has no team to lend.
//!
//! Rayon's queue allocates as jobs pass through it, and a clean scan must not. So the threads of
//! a pool of our own are each given one endless job: to sleep until there is a scan to help with.

use std::sync::{Condvar, Mutex, MutexGuard, OnceLock, PoisonError};

use super::team::Work;

pub(crate) struct Crew {
    board: Mutex<Board>,
    posted: Condvar,
    finished: Condvar,
}

struct Board {
    work: Option<Work<'static>>,
    /// Counts postings, so that a thread takes each at most once.
    round: u64,
    /// The threads that are inside `work`.
    busy: usize,
}

static CREW: Crew = Crew {
    board: Mutex::new(Board { work: None, round: 0, busy: 0 }),
    posted: Condvar::new(),
    finished: Condvar::new(),
};

impl Crew {
    /// The process's crew, unless rayon is set to one thread or no more can be started.
    pub fn get() -> Option<&'static Self> {
        static POOL: OnceLock<Option<rayon::ThreadPool>> = OnceLock::new();
        let pool = POOL.get_or_init(|| {
            let helpers = Some(CREW.threads() - 1).filter(|&helpers| helpers > 0)?;
            let builder =
                rayon::ThreadPoolBuilder::new().thread_name(|i| format!("bitmend-scan-{i}"));
            let pool = builder.num_threads(helpers).build().ok()?;
            // Waiting for each thread to start keeps its start-up allocations out of the first scan.
            pool.broadcast(|_| ());
            pool.spawn_broadcast(|_| CREW.serve());
            Some(pool)
        });
        pool.as_ref().map(|_| &CREW)
    }

    /// The threads of a scan, the caller's included.
    pub fn threads(&self) -> usize {
        rayon::current_num_threads()
    }

    fn board(&self) -> MutexGuard<'_, Board> {
        self.board.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn serve(&self) {
        let (mut board, mut served) = (self.board(), 0);
        loop {
            match board.work {
                Some(work) if board.round != served => {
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

    /// Calls `work` here, and on each of the crew's threads that wakes before that call returns.
    /// While the crew helps another scan, the caller works alone.
    pub fn run(&self, work: Work) {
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
            self.posted.notify_all();
            Posting(self)
        });
        drop(board);
        work();
    }
}
