//! The .deb and the tarball, each installed outside the checkout.

use crate::common::*;

#[test]
#[ignore = "needs root and dpkg"]
fn each_package_installs_and_runs_a_job() {
    let cluster = Cluster::unstarted();
    cluster.shell(&format!("BINARY={BINARY} {}/packaging/build out", env!("CARGO_MANIFEST_DIR"))).ok();
    let install = "mkdir -p deb/var/lib/dpkg local; tar -C local --strip-components 1 -xf out/*.tar.gz
        PATH=$PATH:/sbin dpkg --root=$PWD/deb --log=/dev/null --force-depends --force-script-chrootless -i out/*.deb";
    cluster.shell(&format!("set -e; {install}")).ok();
    for prefix in ["deb/usr", "local"] {
        let code = format!(
            "set -e; PATH=$PWD/{prefix}/bin:/usr/bin:/bin; dunlin up --config deb/etc/dunlin/dunlin.toml; dunlin run -- echo works; dunlin down
            zgrep -c '^.TH' {prefix}/share/man/man1/dunlin-submit.1.gz
            . {prefix}/share/bash-completion/completions/dunlin; COMP_WORDS=(dunlin submit --arr) COMP_CWORD=2; _dunlin dunlin --arr submit; echo $COMPREPLY
            grep Delegate {prefix}/lib/systemd/system/dunlin-agent.service"
        );
        assert_eq!(cluster.shell(&code).ok(), "works\n1\n--array\nDelegate=yes\n", "{prefix}");
    }
}
