//! The released names of methods that have been renamed. See docs/compatibility.md.

#[doc(hidden)]
impl crate::confine::Confinement {
    pub fn tend(&mut self) {
        self.refresh_masks();
    }
}
