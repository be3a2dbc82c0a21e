//! Moves slow destructors off the async worker threads.

use std::ops::{Deref, DerefMut};

/// Drops its value on a blocking thread. Closing the last descriptor of a large file can be slow.
pub(super) struct SlowToDrop<T: Send + 'static>(Option<T>);

impl<T: Send> SlowToDrop<T> {
    pub(super) fn new(value: T) -> Self {
        Self(Some(value))
    }
}

impl<T: Send> Deref for SlowToDrop<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only `drop` takes the value")
    }
}

impl<T: Send> DerefMut for SlowToDrop<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.0.as_mut().expect("only `drop` takes the value")
    }
}

impl<T: Send> Drop for SlowToDrop<T> {
    fn drop(&mut self) {
        let value = self.0.take();
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn_blocking(move || drop(value));
        }
    }
}
