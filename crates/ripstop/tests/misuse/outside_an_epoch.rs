use ripstop::{LockKind, Result, Window};

async fn with_no_epoch(window: &mut Window<u64>) {
    let _ = window.put(0, 0..1, &[1]);
}

async fn after_the_last_fence(window: &mut Window<u64>) -> Result<()> {
    let epoch = window.fence().await?;
    epoch.close().await?;
    epoch.put(0, 0..1, &[1]).await
}

async fn across_an_unlock(window: &mut Window<u64>) -> Result<Vec<u64>> {
    let lock = window.lock(0, LockKind::Shared).await?;
    let get = lock.get(0, 0..1);
    lock.unlock().await?;
    get.await
}

async fn in_two_epochs(window: &mut Window<u64>) -> Result<()> {
    let epoch = window.fence().await?;
    let _lock = window.lock(0, LockKind::Exclusive).await?;
    epoch.close().await
}

fn main() {}
