//! An upload's bytes on their pipe. A pipe also ends when its writer dies, so each piece has its
//! length before it, and only an empty one marks the true end.

use std::io::{self, BufReader, Read};

pub fn header(length: u32) -> [u8; 4] {
    length.to_le_bytes()
}

pub(super) struct Frames<R> {
    pipe: BufReader<R>,
    /// What is left of the current piece. `None` after the end.
    left: Option<u32>,
}

impl<R: Read> Frames<R> {
    pub fn new(pipe: R) -> Self {
        Self { pipe: BufReader::with_capacity(super::BUFFER_BYTES, pipe), left: Some(0) }
    }
}

impl<R: Read> Read for Frames<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let cut_off = || io::Error::other("the upload was cut off");
        if self.left == Some(0) {
            let mut header = [0; 4];
            self.pipe.read_exact(&mut header).map_err(|_| cut_off())?;
            self.left = Some(u32::from_le_bytes(header)).filter(|&length| length > 0);
        }
        let Some(left) = self.left.as_mut().filter(|_| !buffer.is_empty()) else { return Ok(0) };
        match (&mut self.pipe).take((*left).into()).read(buffer)? {
            0 => Err(cut_off()),
            length => {
                *left -= length as u32;
                Ok(length)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_whole_of_an_upload_reads_to_an_end() {
        let whole = [&header(2)[..], b"ab", &header(3), b"cde", &header(0)].concat();
        let read = |length| io::read_to_string(Frames::new(&whole[..length])).ok();
        assert_eq!(read(whole.len()).as_deref(), Some("abcde"));
        assert!((0..whole.len()).all(|length| read(length).is_none()));
    }
}
