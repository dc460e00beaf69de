#include "comm/engine/agreement.h"

namespace torch_ext::comm {
namespace {

Summary summarize_host(Peers& peers, const Call& call) {
  const Members& members = peers.members();
  Summary summary;
  for (int local_rank = 0; local_rank < members.local_size(); ++local_rank) {
    const auto& slot = peers.memory().control(local_rank).headers[call.sequence % 2];
    peers.await(call, local_rank, slot.sequence, call.sequence);
    const Summary own(members.host_ranks()[local_rank], slot.content);
    if (local_rank == 0) {
      summary = own;
    } else {
      summary.merge(own);
    }
  }
  return summary;
}

// The dissemination barrier of Hensgen, Finkel and Manber: ceil(log2(hosts)) messages per leader.
void merge_other_hosts(Peers& peers, const Call& call, Summary& summary) {
  const auto& hosts = peers.members().hosts();
  const int count = hosts.size(), host = peers.members().host();
  peers.monitor().announce(call.sequence);
  for (int distance = 1; distance < count; distance *= 2) {
    Summary theirs;
    const int from = hosts[(host + count - distance) % count][0];
    const int to = hosts[(host + distance) % count][0];
    const Message incoming = peers.receive(call, from, kAgreementTag, &theirs, sizeof(theirs));
    const Message outgoing = peers.send(call, to, kAgreementTag, &summary, sizeof(summary));
    const auto suspects = distance == 1 ? Peers::Suspects::Host : Peers::Suspects::Anyone;
    peers.await(call, incoming, suspects);
    peers.await(call, outgoing, suspects);
    summary.merge(theirs);
  }
}

}  // namespace

void post_header(Peers& peers, const Call& call, const Header& header) {
  ControlBlock& control = peers.control();
  auto& slot = control.headers[call.sequence % 2];
  slot.content = header;
  control.publish(slot.sequence, call.sequence);
}

Summary agree(Peers& peers, const Call& call) {
  if (peers.members().hosts().size() == 1) return summarize_host(peers, call);

  auto& posted = peers.memory().control(0).summaries[call.sequence % 2];
  if (peers.members().local_rank() == 0) {
    Summary summary = summarize_host(peers, call);
    merge_other_hosts(peers, call, summary);
    posted.content = summary;
    peers.control().publish(posted.sequence, call.sequence);
  } else {
    peers.await(call, 0, posted.sequence, call.sequence);
  }
  return posted.content;
}

}  // namespace torch_ext::comm
