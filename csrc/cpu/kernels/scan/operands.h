// One thread's access to a scan's operands. An operand whose dtype or strides the scanner cannot
// use directly is staged: copied through a buffer, a block at a time.
#pragma once

#include <algorithm>

#include "cpu/kernels/scan/division.h"
#include "cpu/kernels/staging.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {

class Operands {
 public:
  using Role = ScanPlan::Role;

  Operands(const ScanPlan& plan, const Division& division) : plan_(plan), division_(division) {}

  bool has(int role) const { return plan_.operand[role].data != nullptr; }
  DType scanned_dtype(int role) const { return division_.scanned[role]; }
  int64_t lines() const { return lines_; }
  int64_t layers() const { return layers_; }

  // Allocates the staging buffers with take(bytes), for blocks of at most `elements` elements.
  template <typename Take>
  void take_buffers(Take take, int64_t elements) {
    for (int role = 0; role < ScanPlan::kRoles; ++role) {
      if (has(role) && role != Role::kReset)
        buffer_[role] = take(elements * size_of(scanned_dtype(role)));
    }
    if (rounds_input()) rounded_ = take(elements * size_of(plan_.function.dtype));
  }

  void enter_strip(int64_t strip) {
    int64_t offset[Division::kFirstLayer + 1];
    division_.strips.locate(strip, 0, offset);
    lines_ = std::min(division_.strip_lines, division_.lines.size - offset[Division::kFirstLine]);
    layers_ =
        std::min(division_.strip_layers, division_.all_layers - offset[Division::kFirstLayer]);
    for (int role = 0; role < ScanPlan::kRoles; ++role) {
      if (!has(role)) continue;
      const auto& operand = plan_.operand[role];
      strip_[role] = static_cast<char*>(operand.data) + offset[role] * size_of(operand.dtype);
    }
  }

  // The block is `length` steps from `begin`, counted in scan order.
  void enter_block(int64_t begin, int64_t length) {
    lowest_ = plan_.reverse ? plan_.length - begin - length : begin;
    length_ = length * layers_;
  }

  // The current block of an operand: an input's values, or the memory to write an output to.
  Stream open(int role) {
    const Matrix stored = in_place(role);
    const DType dtype = scanned_dtype(role);
    const bool rounds = role == Role::kInput && rounds_input();
    Matrix used = stored;
    staged_[role] = rounds || !same_bits(stored.dtype, dtype) ||
                    (stored.column_stride != 1 && !division_.gathers);
    if (staged_[role]) {
      // One row of a broadcast input stands for all.
      const bool repeats = role >= Role::kInput && stored.row_stride == 0;
      const int64_t count = repeats ? 1 : rows(role), width = columns(role);
      used = {buffer_[role], dtype, repeats ? 0 : width, 1};
      const Matrix rounded{rounded_, plan_.function.dtype, used.row_stride, 1};
      if (rounds) copy_matrix(rounded, stored, count, width);
      if (role >= Role::kInput) copy_matrix(used, rounds ? rounded : stored, count, width);
    }
    Stream stream{static_cast<char*>(used.data), used.column_stride * size_of(dtype),
                  used.row_stride * size_of(dtype), is_narrow(dtype)};
    if (is_along(role)) std::swap(stream.lane_bytes, stream.step_bytes);
    stream.across = stream.lane_bytes == size_of(dtype) && !division_.lanes_are_tiles();
    if (plan_.reverse) {
      stream.data += (length_ - 1) * stream.step_bytes;
      stream.step_bytes = -stream.step_bytes;
    }
    return stream;
  }

  // Copies a staged output from its buffer to the tensor.
  void close(int role) const {
    if (!staged_[role]) return;
    copy_matrix(in_place(role), {buffer_[role], scanned_dtype(role), columns(role), 1}, rows(role),
                columns(role));
  }

  // The strip's reset mask, from the first step of the scan.
  Stream mask() const {
    const int64_t step = plan_.operand[Role::kReset].step;
    return {strip_[Role::kReset] + (plan_.reverse ? (plan_.length - 1) * step : 0),
            division_.lines.stride[Role::kReset], plan_.reverse ? -step : step};
  }

  // A stream whose step p holds the lines' initial values, if piece p starts a segment.
  Stream open_initials(const Piece* pieces, int64_t count) const {
    const Stream rows = per_piece(Role::kInitial);
    for (int64_t p = 0; p < count; ++p) {
      if (!pieces[p].starts_segment) continue;
      copy_matrix(row_of(Role::kInitial, p), of_segment(Role::kInitial, pieces[p]), 1, lines_);
      if (rows.step_bytes == 0) break;
    }
    return rows;
  }

  // A stream whose step p receives the lines' final values, if piece p ends a segment.
  Stream open_finals() const { return per_piece(Role::kFinal); }
  void close_finals(const Piece* pieces, int64_t count) const {
    for (int64_t p = 0; p < count; ++p) {
      if (!pieces[p].ends_segment) continue;
      copy_matrix(of_segment(Role::kFinal, pieces[p]), row_of(Role::kFinal, p), 1, lines_);
    }
  }

 private:
  static bool same_bits(DType stored, DType scanned) {
    return stored == scanned || (stored == DType::UInt64 && scanned == DType::Int64);
  }
  static bool is_narrow(DType scanned) {
    return scanned == DType::Int32 || scanned == DType::Float32 || scanned == DType::Complex64;
  }

  Stream per_piece(int role) const {
    const DType dtype = scanned_dtype(role);
    return {buffer_[role], size_of(dtype),
            plan_.operand[role].step == 0 ? 0 : lines_ * size_of(dtype), is_narrow(dtype), true};
  }
  Matrix row_of(int role, int64_t piece) const {
    return {buffer_[role] + piece * per_piece(role).step_bytes, scanned_dtype(role), 0, 1};
  }
  Matrix of_segment(int role, const Piece& piece) const {
    const auto [data, dtype, step] = plan_.operand[role];
    return {strip_[role] + piece.segment * step * size_of(dtype), dtype, 0,
            division_.lines.stride[role]};
  }

  // Whether input 0 must be rounded to float16 or bfloat16 first. Any other cast to the result's
  // dtype is exact, or is done by staging.
  bool rounds_input() const {
    const DType dtype = plan_.function.dtype;
    return division_.casts_input && is_half(dtype) && dtype != plan_.operand[Role::kInput].dtype;
  }

  // An operand's block as a matrix in the order of its memory.
  bool is_along(int role) const { return division_.is_along[role]; }
  int64_t rows(int role) const { return is_along(role) ? lines_ : length_; }
  int64_t columns(int role) const { return is_along(role) ? length_ : lines_; }
  Matrix in_place(int role) const {
    const auto [data, dtype, step] = plan_.operand[role];
    char* first = strip_[role] + lowest_ * step * size_of(dtype);
    const int64_t stride = division_.lines.stride[role];
    return is_along(role) ? Matrix{first, dtype, stride, step} : Matrix{first, dtype, step, stride};
  }

  const ScanPlan& plan_;
  const Division& division_;

  char* strip_[ScanPlan::kRoles];
  int64_t lines_ = 0, layers_ = 0, lowest_ = 0, length_ = 0;

  char* buffer_[ScanPlan::kRoles];
  char* rounded_ = nullptr;
  bool staged_[ScanPlan::kRoles] = {};
};

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
