//! This host's accounts. Each call goes through NSS, and may block.

use std::ffi::CString;
use std::io;

use nix::unistd::{Group, User, getgrouplist};

use crate::messages::runner::Login;

pub const ROOT: &str = "root";

/// A uid without an account goes by its number.
pub fn name_of(uid: u32) -> io::Result<String> {
    if uid == 0 {
        return Ok(ROOT.into());
    }
    Ok(User::from_uid(uid.into())?.map_or_else(|| uid.to_string(), |user| user.name))
}

/// The error completes "the user NAME ...".
pub fn login(name: &str) -> Result<Login, String> {
    let unknown = |errno| format!("cannot be looked up: {errno}");
    // Some directories ignore case, and two spellings must not make two users of one.
    let user = User::from_name(name).map_err(unknown)?.filter(|user| user.name == name).ok_or("is unknown")?;
    if user.uid.is_root() && name != ROOT {
        return Err("would be root".into());
    }
    let groups = getgrouplist(&CString::new(name).map_err(|_| "is unknown")?, user.gid).map_err(unknown)?;
    Ok(Login { uid: user.uid.into(), gid: user.gid.into(), groups: groups.into_iter().map(Into::into).collect() })
}

/// Those of `groups` that the user is in.
pub fn groups_among<'a>(name: &str, groups: impl IntoIterator<Item = &'a str>) -> io::Result<Vec<String>> {
    let (Ok(login), mut own) = (login(name), Vec::new()) else { return Ok(Vec::new()) };
    for name in groups {
        own.extend(
            Group::from_name(name)?.filter(|group| login.groups.contains(&group.gid.into())).map(|_| name.into()),
        );
    }
    Ok(own)
}
