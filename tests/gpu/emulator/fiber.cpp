#include "fiber.h"

#include <algorithm>

// Pushes the registers that a call must preserve, stores the stack pointer in `*from`, and returns
// from the call that left `to` in the same way. Stack pointers are aligned to 16 bytes at calls.
extern "C" __attribute__((visibility("hidden"))) void switch_stack(void** from, void* to);

#if defined(__x86_64__)

// Six registers and the return address; then, on a new stack, the return address of `function`.
constexpr int kFrameWords = 8, kReturnAddress = 6;

asm(R"(
  .pushsection .text
switch_stack:
  .irp register, rbx, rbp, r12, r13, r14, r15
    push %\register
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp register, r15, r14, r13, r12, rbp, rbx
    pop %\register
  .endr
  ret
  .popsection
)");

#elif defined(__aarch64__)

// x19 to x30, of which the last is the return address, and d8 to d15.
constexpr int kFrameWords = 20, kReturnAddress = 11;

asm(R"(
  .pushsection .text
  .macro transfer_registers with
    \with x19, x20, [sp, 0]
    \with x21, x22, [sp, 16]
    \with x23, x24, [sp, 32]
    \with x25, x26, [sp, 48]
    \with x27, x28, [sp, 64]
    \with x29, x30, [sp, 80]
    \with d8, d9, [sp, 96]
    \with d10, d11, [sp, 112]
    \with d12, d13, [sp, 128]
    \with d14, d15, [sp, 144]
  .endm
  .balign 4
switch_stack:
  sub sp, sp, 160
  transfer_registers stp
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  transfer_registers ldp
  add sp, sp, 160
  ret
  .popsection
)");

#else
#error "the GPU emulator runs on x86-64 and aarch64"
#endif

namespace torch_ext::gpu {

constexpr int kStackWords = (64 << 10) / sizeof(void*);

Fiber::Fiber(void (*function)()) : stack_(new void*[kStackWords]) {
  void** frame = stack_.get() + kStackWords - kFrameWords;
  std::fill_n(frame, kFrameWords, nullptr);
  frame[kReturnAddress] = reinterpret_cast<void*>(function);
  fiber_top_ = frame;
}

void Fiber::resume() { switch_stack(&caller_top_, fiber_top_); }

void Fiber::suspend() { switch_stack(&fiber_top_, caller_top_); }

}  // namespace torch_ext::gpu
