//! This host's accounts. Each call goes through NSS, and may block.

use std::ffi::CString;
use std::io;
use std::path::Path;

use nix::unistd::{Group, User, getgrouplist, setgroups, setresgid, setresuid};

use crate::messages::wire::runner::Login;
use crate::model::policy::ROOT;

/// How long an answer may be used again. Short, so that a change to an account counts for the next task.
pub const KEPT_FOR: std::time::Duration = std::time::Duration::from_secs(1);

/// The name of a user. A uid without an account goes by its number.
pub fn name_of(uid: u32) -> io::Result<String> {
    if uid == 0 {
        return Ok(ROOT.into());
    }
    Ok(User::from_uid(uid.into())?.map_or_else(|| uid.to_string(), |user| user.name))
}

pub fn home_of(name: &str) -> Option<String> {
    User::from_name(name).ok()??.dir.into_os_string().into_string().ok()
}

fn account(name: &str) -> io::Result<Option<Login>> {
    // Some directories ignore case, and two spellings must not make two users of one.
    let Some(user) = User::from_name(name)?.filter(|user| user.name == name) else { return Ok(None) };
    let groups = getgrouplist(&CString::new(name)?, user.gid)?.into_iter().map(Into::into).collect();
    Ok(Some(Login { uid: user.uid.into(), gid: user.gid.into(), groups }))
}

/// Looks a user's account up. The error is a phrase that completes "the user NAME ... on NODE".
pub fn login(name: &str) -> Result<Login, String> {
    match account(name) {
        Ok(Some(login)) if login.uid == 0 && name != ROOT => Err("would be root".into()),
        Ok(login) => login.ok_or("is unknown".into()),
        Err(error) => Err(format!("cannot be looked up ({error})")),
    }
}

/// Like [`login`], but with the submitter's primary group if the user is in a group of that name here.
pub fn login_with_group(name: &str, group: Option<&str>) -> Result<Login, String> {
    let login = login(name)?;
    let group = group.map(Group::from_name).transpose().map_err(|error| format!("cannot be looked up ({error})"))?;
    let gid = group.flatten().map(|group| group.gid.into()).filter(|gid| login.uid == 0 || login.groups.contains(gid));
    Ok(Login { gid: gid.unwrap_or(login.gid), ..login })
}

/// Makes this process that user for good. The process must have only one thread.
pub fn become_user(Login { uid, gid, groups }: &Login) -> io::Result<()> {
    super::process::leave_session_keyring();
    let (uid, gid) = ((*uid).into(), (*gid).into());
    setgroups(&groups.iter().map(|group| (*group).into()).collect::<Vec<_>>())?;
    setresgid(gid, gid, gid)?;
    setresuid(uid, uid, uid)?;
    Ok(super::process::drop_capabilities()?)
}

/// Whether this host knows the user, or the group if the name begins with `@`.
pub fn exists(name: &str) -> bool {
    name.strip_prefix('@').map_or_else(|| login(name).is_ok(), |group| matches!(Group::from_name(group), Ok(Some(_))))
}

/// Those of `groups` that the user is in.
pub fn groups_among<'a>(name: &str, groups: impl IntoIterator<Item = &'a str>) -> io::Result<Vec<String>> {
    let (Some(login), mut own) = (account(name)?, Vec::new()) else { return Ok(Vec::new()) };
    for name in groups {
        own.extend(
            Group::from_name(name)?.filter(|group| login.groups.contains(&group.gid.into())).map(|_| name.into()),
        );
    }
    Ok(own)
}

/// Lets this user read the file, and nobody else. It stays root's where the file system has access lists, since its owner could
/// make it writable and fill that file system.
pub fn lend(file: &Path, login: &Login) -> io::Result<()> {
    const READ: u16 = 4;
    // The kernel's `posix_acl_xattr` entries: the owner, a named user, the group, the mask, and others.
    let entries = [
        (0x01u16, READ, u32::MAX),
        (0x02, READ, login.uid),
        (0x04, 0, u32::MAX),
        (0x10, READ, u32::MAX),
        (0x20, 0, u32::MAX),
    ];
    let mut list = 2u32.to_le_bytes().to_vec();
    entries.iter().for_each(|(tag, rights, id)| {
        list.extend([&tag.to_le_bytes()[..], &rights.to_le_bytes(), &id.to_le_bytes()].concat())
    });
    match rustix::fs::setxattr(file, "system.posix_acl_access", &list, rustix::fs::XattrFlags::empty()) {
        Err(rustix::io::Errno::OPNOTSUPP) => std::os::unix::fs::chown(file, Some(login.uid), None),
        other => Ok(other?),
    }
}
