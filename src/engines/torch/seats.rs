//! Lets as many threads through as there are modules for them to run.

use std::sync::{Condvar, Mutex, PoisonError};

use super::lock;

pub(super) struct Seats {
    free: Mutex<usize>,
    freed: Condvar,
}

pub(super) struct Seat<'a>(&'a Seats);

impl Seats {
    pub fn new(count: usize) -> Self {
        Self { free: Mutex::new(count), freed: Condvar::new() }
    }

    pub fn add(&self) {
        *lock(&self.free) += 1;
        self.freed.notify_one();
    }

    pub fn take(&self) -> Seat<'_> {
        let free = self.freed.wait_while(lock(&self.free), |free| *free == 0);
        *free.unwrap_or_else(PoisonError::into_inner) -= 1;
        Seat(self)
    }
}

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        self.0.add();
    }
}
