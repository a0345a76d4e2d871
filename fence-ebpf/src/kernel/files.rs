//! Files, dentries and mounts.

use super::{Dentry, File, Mount, OFFSETS, Sock, read};

/// A `struct path`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Path {
    vfsmount: u64,
    pub dentry: Dentry,
}

impl Path {
    /// Another file of the same mount.
    #[inline(always)]
    pub fn with(self, dentry: Dentry) -> Self {
        Self { dentry, ..self }
    }

    #[inline(always)]
    pub fn mount(self) -> Mount {
        Mount(self.vfsmount.wrapping_sub(offset!(mount_public)))
    }
}

impl File {
    pub const MODE_WRITE: u32 = 1 << 1;
    pub const MODE_PATH: u32 = 1 << 14;
    pub const MODE_CREATED: u32 = 1 << 20;

    #[inline(always)]
    pub fn path(self) -> Path {
        read(self.0 + offset!(file_path))
    }

    #[inline(always)]
    pub fn mode(self) -> u32 {
        read(self.0 + offset!(file_mode))
    }

    #[inline(always)]
    pub fn flags(self) -> u32 {
        read(self.0 + offset!(file_flags))
    }

    #[inline(always)]
    pub fn is_for_exec(self) -> bool {
        const FMODE_EXEC: u32 = 0x20;
        self.flags() & FMODE_EXEC != 0
    }

    #[inline(always)]
    pub fn inode_number(self) -> u64 {
        read(read::<u64>(self.0 + offset!(file_inode)) + offset!(inode_number))
    }

    /// A copy that the supervisor has mounted over a denied file. It marks those with the sticky bit.
    #[inline(always)]
    pub fn is_redacted_copy(self) -> bool {
        const TYPE_AND_STICKY: u16 = 0o171_000;
        const STICKY_FILE: u16 = 0o101_000;
        let (path, inode) = (self.path(), read::<u64>(self.0 + offset!(file_inode)));
        read::<u16>(inode + offset!(inode_mode)) & TYPE_AND_STICKY == STICKY_FILE
            && path.mount().root().0 == path.dentry.0
    }

    /// Only for a file that is known to be a socket.
    #[inline(always)]
    pub fn sock(self) -> Sock {
        Sock::of_socket(read(self.0 + offset!(file_private)))
    }
}

impl Dentry {
    #[inline(always)]
    pub fn parent(self) -> Self {
        Self(read(self.0 + offset!(dentry_parent)))
    }

    /// The name's address and length.
    #[inline(always)]
    pub fn name(self) -> (u64, u32) {
        let [hash_and_length, address]: [u64; 2] = read(self.0 + offset!(dentry_name));
        (address, (hash_and_length >> 32) as u32)
    }

    #[inline(always)]
    pub fn children(self) -> List {
        List::at(self.0 + offset!(dentry_children))
    }

    #[inline(always)]
    pub fn listed_at(node: u64) -> Self {
        Self(node - offset!(dentry_sibling))
    }

    /// The address of its `super_block`.
    #[inline(always)]
    pub fn file_system(self) -> u64 {
        read(self.0 + offset!(dentry_super))
    }

    /// The type of the file that a lookup of its name would find, as in `st_mode`; else 0.
    #[inline(always)]
    pub fn file_type(self) -> u16 {
        const S_IFMT: u16 = 0o170_000;
        let inode: u64 = read(self.0 + offset!(dentry_inode));
        let is_found = inode != 0 && read::<u64>(self.0 + offset!(dentry_hashed)) != 0;
        if is_found { read::<u16>(inode + offset!(inode_mode)) & S_IFMT } else { 0 }
    }
}

/// A place in a `list_head` or an `hlist`, both of which start with the pointer to the next node.
#[repr(C)]
pub struct List {
    head: u64,
    node: u64,
}

impl List {
    #[inline(always)]
    fn at(head: u64) -> Self {
        Self { head, node: head }
    }

    #[inline(always)]
    pub fn advance(&mut self) -> Option<u64> {
        self.node = read(self.node);
        (self.node != 0 && self.node != self.head).then_some(self.node)
    }
}

impl Mount {
    #[inline(always)]
    pub fn root(self) -> Dentry {
        Dentry(read(self.0 + offset!(mount_root)))
    }

    #[inline(always)]
    pub fn parent(self) -> Self {
        Self(read(self.0 + offset!(mount_parent)))
    }

    #[inline(always)]
    pub fn is_detached(self) -> bool {
        read::<u64>(self.0 + offset!(mount_namespace)) == 0
    }

    #[inline(always)]
    pub fn point(self) -> Dentry {
        Dentry(read(self.0 + offset!(mount_point)))
    }

    #[inline(always)]
    pub fn children(self) -> List {
        List::at(self.0 + offset!(mount_children))
    }

    #[inline(always)]
    pub fn listed_at(node: u64) -> Self {
        Self(node - offset!(mount_sibling))
    }

    #[inline(always)]
    pub fn next_sibling(self) -> Option<Self> {
        let mut siblings =
            List { node: self.0 + offset!(mount_sibling), ..self.parent().children() };
        siblings.advance().map(Self::listed_at)
    }

    /// One that is in no namespace: for pipes, for message queues, or an overlay's own view of a layer.
    #[inline(always)]
    pub fn is_internal(self) -> bool {
        const MNT_NS_INTERNAL: u64 = -22i64 as u64;
        read::<u64>(self.0 + offset!(mount_namespace)) == MNT_NS_INTERNAL
    }

    #[inline(always)]
    pub fn path_of(self, dentry: Dentry) -> Path {
        Path { vfsmount: self.0 + offset!(mount_public), dentry }
    }
}

/// Whether the hook `inode_setattr` has a further argument first, as it does from Linux 6.9.
#[inline(always)]
pub fn setattr_has_idmap() -> bool {
    offset!(setattr_arguments) == 3
}

/// Whether the `struct iattr` at this address comes from `utimes` or its like.
#[inline(always)]
pub fn sets_times(attributes: u64) -> bool {
    const ATTR_TIMES_SET_OR_TOUCH: u32 = 3 << 16;
    read::<u32>(attributes + offset!(attributes_valid)) & ATTR_TIMES_SET_OR_TOUCH != 0
}
