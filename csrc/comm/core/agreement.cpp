#include "comm/core/agreement.h"

namespace torch_ext::comm {
namespace {

Summary summarize_host(Peers& peers, const Call& call) {
  const Members& members = peers.members();
  Summary summary;
  for (int seat = 0; seat < members.seats(); ++seat) {
    const auto& post = peers.memory().desk(seat).headers[call.sequence % 2];
    peers.await(call, seat, post.sequence, call.sequence);
    const Summary own(members.neighbours()[seat], post.content);
    if (seat == 0) {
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
  Desk& desk = peers.desk();
  auto& post = desk.headers[call.sequence % 2];
  post.content = header;
  desk.publish(post.sequence, call.sequence);
}

Summary agree(Peers& peers, const Call& call) {
  if (peers.members().hosts().size() == 1) return summarize_host(peers, call);

  auto& verdict = peers.memory().desk(0).verdicts[call.sequence % 2];
  if (peers.members().seat() == 0) {
    Summary summary = summarize_host(peers, call);
    merge_other_hosts(peers, call, summary);
    verdict.content = summary;
    peers.desk().publish(verdict.sequence, call.sequence);
  } else {
    peers.await(call, 0, verdict.sequence, call.sequence);
  }
  return verdict.content;
}

}  // namespace torch_ext::comm
