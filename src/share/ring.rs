//! Who has which of a channel's slots, as the publisher knows it.
//!
//! A mailbox is believed only about the slots that its subscriber has been lent. So the worst that a
//! subscriber can do is to keep those.

use std::sync::Arc;

use super::bell;
use super::mailbox::{Ending, FrameHeader, Mailbox};
use super::socket::Socket;
use super::subscriber::Delivery;

/// A bit for each slot.
type SlotSet = u64;

fn slots_in(set: SlotSet) -> impl Iterator<Item = usize> {
    (0..SlotSet::BITS - set.leading_zeros())
        .map(|slot| slot as usize)
        .filter(move |slot| set >> slot & 1 == 1)
}

struct Member {
    socket: Arc<Socket>,
    mailbox: Mailbox,
    delivery: Delivery,
    /// The slots that it has been offered, and has not given back.
    lent: SlotSet,
    /// It has been offered no frame of this number, or a later one.
    next: u64,
    has_left: bool,
}

impl Member {
    fn offer(&mut self, slot: usize, frame: &FrameHeader) {
        self.mailbox.offer(slot, frame);
        (self.lent, self.next) = (self.lent | 1 << slot, frame.number + 1);
        bell::ring(&self.socket);
    }

    fn withdraw_offers(&mut self) {
        slots_in(self.lent).for_each(|slot| self.mailbox.withdraw(slot));
        self.collect();
    }

    fn collect(&mut self) {
        let returned = slots_in(self.lent).filter(|&slot| self.mailbox.is_free(slot));
        self.lent = returned.fold(self.lent, |lent, slot| lent & !(1 << slot));
    }

    fn wants(&self, delivery: Delivery, frame: &FrameHeader) -> bool {
        self.delivery == delivery && !self.has_left && self.next <= frame.number
    }
}

pub(super) struct SlotRing {
    count: usize,
    /// The slots from their acquiring until their frames are announced.
    writing: SlotSet,
    /// The search for a free slot begins here, so that the newest frame is the last to be overwritten.
    cursor: usize,
    members: Vec<Member>,
    /// How many frames have been announced, and the last of them until its slot is acquired again.
    announced: u64,
    newest: Option<(usize, FrameHeader)>,
}

impl SlotRing {
    pub(super) fn new(count: usize) -> Self {
        Self { count, writing: 0, cursor: 0, members: Vec::new(), announced: 0, newest: None }
    }

    pub(super) fn announced(&self) -> u64 {
        self.announced
    }

    pub(super) fn subscribers(&self) -> usize {
        self.members.iter().filter(|member| !member.has_left).count()
    }

    pub(super) fn sockets(&self) -> impl Iterator<Item = Arc<Socket>> {
        self.members.iter().map(|member| member.socket.clone())
    }

    pub(super) fn admit(&mut self, socket: Socket, mailbox: Mailbox, delivery: Delivery) {
        let (socket, next) = (Arc::new(socket), self.announced);
        self.members.push(Member { socket, mailbox, delivery, lent: 0, next, has_left: false });
    }

    /// Takes back all that a subscriber had, as its process is gone.
    pub(super) fn remove(&mut self, socket: &Arc<Socket>) {
        self.members.retain(|member| !Arc::ptr_eq(&member.socket, socket));
    }

    /// Takes back the slots that subscribers have finished with.
    pub(super) fn collect(&mut self) {
        for member in &mut self.members {
            member.has_left |= member.mailbox.has_left();
            if member.has_left { member.withdraw_offers() } else { member.collect() }
        }
        // One slot is for the frame being written, and one for a subscriber to every frame, who may keep
        // the last until the next has come.
        self.offer_newest((self.count - 2).max(1));
    }

    pub(super) fn free_slot(&self) -> Option<usize> {
        let busy = self.members.iter().fold(self.writing, |busy, member| busy | member.lent);
        (self.cursor..self.count).chain(0..self.cursor).find(|slot| busy >> slot & 1 == 0)
    }

    pub(super) fn acquire(&mut self) -> Option<usize> {
        let slot = self.free_slot()?;
        (self.writing, self.cursor) = (self.writing | 1 << slot, (slot + 1) % self.count);
        self.newest.take_if(|(newest, _)| *newest == slot);
        Some(slot)
    }

    pub(super) fn cancel(&mut self, slot: usize) {
        self.writing &= !(1 << slot);
    }

    /// Numbers a frame whose work is over, and offers it.
    pub(super) fn announce(&mut self, slot: usize, frame: FrameHeader) {
        let frame = FrameHeader { number: self.announced, ..frame };
        for member in self.members.iter_mut().filter(|member| member.wants(Delivery::Every, &frame))
        {
            member.offer(slot, &frame);
        }
        (self.announced, self.newest) = (self.announced + 1, Some((slot, frame)));
        self.cancel(slot);
        self.collect();
    }

    /// Offers the newest frame to those who want the latest, unless they could then hold more than
    /// `most` slots between them. That limit is what keeps them from holding the publisher back.
    fn offer_newest(&mut self, most: usize) {
        let Some((slot, frame)) = &self.newest else { return };
        let is_behind = |member: &&mut Member| member.wants(Delivery::Latest, frame);
        self.members.iter_mut().filter(is_behind).for_each(Member::withdraw_offers);
        let latest = self.members.iter().filter(|member| member.delivery == Delivery::Latest);
        let held: SlotSet = latest.fold(1 << slot, |held, member| held | member.lent);
        if held.count_ones() as usize <= most {
            self.members.iter_mut().filter(is_behind).for_each(|member| member.offer(*slot, frame));
        }
    }

    /// Hangs up. The offers stay, for the subscribers to drain.
    pub(super) fn end(&mut self, ending: Ending) {
        self.offer_newest(self.count);
        for member in self.members.drain(..) {
            member.mailbox.end(ending);
            // The channel's thread may still have the socket open.
            _ = rustix::net::shutdown(&member.socket, rustix::net::Shutdown::Both);
        }
    }
}
