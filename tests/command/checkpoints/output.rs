//! What every command that writes a file promises.

use super::*;
use crate::{python, refuses};

const WRITERS: [&str; 4] =
    ["audit m --repair", "seal m", "verify m --repair", "inject m --fault flips=1"];

#[test]
fn nothing_is_replaced_without_force_and_an_input_never() {
    let folder = Folder::sealed(&model(0));
    let seal = folder.read("m.bitmend");
    #[cfg(unix)]
    std::os::unix::fs::symlink("m", folder.path("link")).unwrap();
    for writer in WRITERS {
        folder.write("out", "precious");
        refuses(&mut folder.command(&format!("{writer} -o out")), "--force");
        assert_eq!(folder.read("out"), b"precious");
        folder.json(&format!("{writer} -o out --force"), 0);
        assert!(folder.read("out").len() > 100_000);
        let input = if cfg!(unix) { "./link" } else { "./m" };
        refuses(&mut folder.command(&format!("{writer} -o {input} --force")), "is an input");
    }
    refuses(&mut folder.command("verify m --repair -o m.bitmend --force"), "is an input");
    refuses(&mut folder.command("seal m"), "m.bitmend: exists");
    refuses(&mut folder.command("seal m -o nowhere/seal"), "cannot be written");
    refuses(&mut folder.command("audit m --repair"), "--output");
    assert!(folder.read("m") == model(0) && folder.read("m.bitmend") == seal);
}

/// A limit on the size of files fails a write half-way, or kills the process in the middle of it.
#[cfg(target_os = "linux")]
#[test]
fn a_full_disk_or_a_kill_leaves_no_half_file() {
    let folder = Folder::sealed(&model(0));
    shard(&folder);
    folder.write("old", "precious");
    let before = folder.names();
    for writer in WRITERS {
        let args = format!("{writer} -o old --force");
        refuses(&mut folder.limited("trap '' XFSZ; ulimit -f 64", &args), "cannot be written");
        let killed = folder.limited("ulimit -c 0; ulimit -f 64", &args).output().unwrap();
        assert_eq!(
            std::os::unix::process::ExitStatusExt::signal(&killed.status),
            Some(libc::SIGXFSZ)
        );
        assert_eq!((folder.names(), &folder.read("old")[..]), (before.clone(), &b"precious"[..]));
    }
    // The first shard fits, and the second does not.
    refuses(
        &mut folder.limited("trap '' XFSZ; ulimit -f 600", "audit hub --repair -o new"),
        SHARDS[1],
    );
    assert_eq!(folder.names(), before);
}

#[cfg(unix)]
#[test]
fn a_terminal_gets_a_progress_bar() {
    let folder = Folder::sealed(&model(0));
    let script = format!(
        "import os, pty, sys
os.chdir(sys.argv[1])
os.environ['TERM'] = 'xterm'
shown = []
def keep(terminal):
    shown.append(os.read(terminal, 4096))
    return shown[-1]
for args, label in [('audit m', 'Auditing'), ('seal m --force', 'Sealing'), ('verify m', 'Verifying')]:
    assert pty.spawn([{:?}, *args.split()], keep) == 0
    assert label.encode() in b''.join(shown), shown",
        env!("CARGO_BIN_EXE_bitmend")
    );
    if python::run(&script, folder.0.path()) {
        assert!(!folder.text("verify m", 0).contains("Verifying"));
    }
}
