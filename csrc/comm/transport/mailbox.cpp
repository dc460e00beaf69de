#include "comm/transport/mailbox.h"

#include <algorithm>
#include <cstring>

namespace torch_ext::comm {
namespace {

using PacketKind = Packet::Kind;

// An empty message takes memory too.
int64_t credit_for(int64_t bytes) { return bytes + 4 * sizeof(Packet); }

bool matches(const Operation& receive, int peer, const Packet& envelope) {
  return receive.tag == envelope.tag && (receive.peer == peer || receive.peer == kAnyPeer);
}

}  // namespace

Mailbox::Mailbox(const Members& members, CodeNames names,
                 std::vector<std::unique_ptr<Channel>> channels)
    : members_(members), names_(names), links_(channels.size()) {
  for (size_t peer = 0; peer < links_.size(); ++peer) {
    links_[peer].channel = std::move(channels[peer]);
  }
}

void Mailbox::post(std::shared_ptr<Operation> posted) {
  Operation& operation = *posted;
  operation.position = pending_.insert(pending_.end(), std::move(posted));
  if (operation.sending) {
    Link& link = links_[operation.peer];
    const int64_t used = link.credit_used + credit_for(operation.bytes());
    const bool eager = used - link.credit_returned <= link.channel->eager_credit();
    const Packet envelope{eager ? PacketKind::Eager : PacketKind::Offer, operation.dtype,
                          operation.tag, link.next_id++, operation.bytes()};
    if (eager) link.credit_used = used;
    if (!eager) link.offered[envelope.id] = &operation;
    operation.needs_peer = true;
    link.urgent.push_back({envelope, eager ? &operation : nullptr});
    return;
  }
  const auto found = std::ranges::find_if(unmatched_messages_, [&](const Incoming* message) {
    return matches(operation, message->peer, message->envelope);
  });
  if (found == unmatched_messages_.end()) return unmatched_receives_.push_back(&operation);
  Incoming& message = **found;
  unmatched_messages_.erase(found);
  const auto copy = std::move(message.copy);
  match(message, operation);
  if (copy) on_payload(message, copy.get(), std::exchange(message.arrived, 0));
}

bool Mailbox::progress() {
  bool progressed = false;
  for (int peer = 0; peer < std::ssize(links_); ++peer) {
    Link& link = links_[peer];
    if (!link.channel) continue;
    // A packet that nothing waits for stays in the channel, which saves copying it twice.
    if (!unmatched_receives_.empty() || link.receiving > 0 || !link.offered.empty() || closing_) {
      progressed |= read_packet(peer);
    }
    progressed |= write_packet(link);
    auto& undelivered = link.undelivered;
    while (!undelivered.empty() && link.channel->delivered(undelivered.front().first)) {
      finish(*undelivered.front().second);
      undelivered.pop_front();
      progressed = true;
    }
  }
  return progressed;
}

bool Mailbox::write_packet(Link& link) {
  std::list<Outgoing>& queue = link.urgent.empty() ? link.data : link.urgent;
  if (queue.empty()) return false;
  auto& [next, operation] = queue.front();
  const bool has_payload = next.kind == PacketKind::Eager || next.kind == PacketKind::Data;
  const int64_t left = has_payload ? next.bytes - operation->moved : 0;
  Packet* packet = link.channel->reserve(left, next.bytes);
  if (!packet) return false;

  const int64_t bytes = next.payload_bytes = packet->payload_bytes;
  next.released = link.credit_released;
  *packet = next;
  if (bytes > 0) {
    const int element = operation->element_bytes;
    operation->block.read(operation->moved / element, bytes / element, element, packet->payload());
    operation->moved += bytes;
  }
  const uint64_t ticket = link.channel->commit();

  if (bytes == left) {
    if (operation) link.undelivered.emplace_back(ticket, operation);
    queue.pop_front();
  } else if (next.kind == PacketKind::Eager) {
    next.kind = PacketKind::Data;
    link.data.splice(link.data.end(), queue, queue.begin());
  }
  return true;
}

bool Mailbox::read_packet(int peer) {
  Link& link = links_[peer];
  const Packet* packet = link.channel->peek();
  if (!packet) return false;
  link.credit_returned = packet->released;
  switch (packet->kind) {
    case PacketKind::Eager:
      on_envelope(peer, *packet);
      [[fallthrough]];
    case PacketKind::Data:
      on_payload(link.incoming.at(packet->id), packet->payload(), packet->payload_bytes);
      break;
    case PacketKind::Offer:
      on_envelope(peer, *packet);
      break;
    case PacketKind::Accept:
      on_accept(link, *packet);
      break;
  }
  link.channel->pop();
  return true;
}

void Mailbox::on_envelope(int peer, const Packet& packet) {
  Incoming& message =
      links_[peer].incoming.emplace(packet.id, Incoming{peer, packet}).first->second;
  const auto found = std::ranges::find_if(
      unmatched_receives_, [&](const Operation* each) { return matches(*each, peer, packet); });
  if (found != unmatched_receives_.end()) {
    Operation& receive = **found;
    unmatched_receives_.erase(found);
    return match(message, receive);
  }
  if (packet.kind == PacketKind::Offer && closing_) return decline(message, nullptr);
  if (packet.kind == PacketKind::Eager) message.copy.reset(new char[packet.bytes]);
  unmatched_messages_.push_back(&message);
}

void Mailbox::on_accept(Link& link, const Packet& packet) {
  Operation* send = link.offered.extract(packet.id).mapped();
  if (packet.bytes == 0) return finish(*send);
  link.data.push_back({{.kind = PacketKind::Data, .id = packet.id, .bytes = packet.bytes}, send});
}

void Mailbox::on_payload(Incoming& message, const char* payload, int64_t bytes) {
  const int64_t offset = std::exchange(message.arrived, message.arrived + bytes);
  Operation* receive = message.receive;
  if (!receive) return void(std::memcpy(message.copy.get() + offset, payload, bytes));
  if (const int element = receive->element_bytes; receive->error.empty()) {
    receive->block.write(offset / element, bytes / element, element, payload);
  }
  receive->moved = message.arrived;
  if (message.arrived < message.envelope.bytes) return;
  Link& link = links_[message.peer];
  --link.receiving;
  link.incoming.erase(uint64_t{message.envelope.id});
  finish(*receive);
}

// A message that does not fit is dropped. Only its receive fails, and the group stays usable.
void Mailbox::match(Incoming& message, Operation& receive) {
  const Packet& envelope = message.envelope;
  Link& link = links_[message.peer];
  receive.peer = message.peer;
  receive.needs_peer = true;
  if (envelope.dtype != receive.dtype) {
    receive.error = members_.name(message.peer) + " sent " + names_.dtype(envelope.dtype) +
                    ", but the tensor of " + members_.name(members_.rank()) + " is " +
                    names_.dtype(receive.dtype);
  } else if (envelope.bytes > receive.bytes()) {
    receive.error = members_.name(message.peer) + " sent " +
                    std::to_string(envelope.bytes / receive.element_bytes) +
                    " elements, but the tensor of " + members_.name(members_.rank()) + " has " +
                    std::to_string(receive.block.count);
  }
  if (envelope.kind == PacketKind::Eager) {
    link.credit_released += credit_for(envelope.bytes);
  } else if (envelope.bytes == 0 || !receive.error.empty()) {
    return decline(message, &receive);
  } else {
    const Packet accept{.kind = PacketKind::Accept, .id = envelope.id, .bytes = envelope.bytes};
    link.urgent.push_back({accept, nullptr});
  }
  message.receive = &receive;
  ++link.receiving;
}

// Completes the offer's send without its data.
void Mailbox::decline(Incoming& offer, Operation* receive) {
  Link& link = links_[offer.peer];
  const uint64_t id = offer.envelope.id;
  link.urgent.push_back({{.kind = PacketKind::Accept, .id = id}, receive});
  link.incoming.erase(id);
}

void Mailbox::finish(Operation& operation) {
  finished_.splice(finished_.end(), pending_, operation.position);
}

void Mailbox::set_closing(bool closing) {
  closing_ = closing;
  if (!closing) return;
  for (Operation* receive : std::exchange(unmatched_receives_, {})) {
    receive->error = "the group was destroyed before a message came";
    finish(*receive);
  }
  unmatched_messages_.remove_if([&](Incoming* message) {
    const bool offer = message->envelope.kind == PacketKind::Offer;
    if (offer) decline(*message, nullptr);
    return offer;
  });
}

void Mailbox::fail_all(const std::string& cause) {
  for (const auto& operation : pending_) operation->error = cause;
  finished_.splice(finished_.end(), pending_);
  unmatched_receives_.clear();
  unmatched_messages_.clear();
  links_.clear();
}

}  // namespace torch_ext::comm
