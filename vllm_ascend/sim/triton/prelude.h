// What translated kernels share. 16-bit floats are held as float and rounded after each step.
typedef _Bool i1;
typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef _Bool u1;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64, ptr;
typedef float f16, bf16, f32;

#define BITCAST(from, to, x) (((union { from a; to b; }){.a = (x)}).b)

static inline f32 from_bits_f32(u32 bits) { return BITCAST(u32, f32, bits); }
static inline f32 from_bits_f16(u16 bits) { return BITCAST(u16, _Float16, bits); }
static inline f32 from_bits_bf16(u16 bits) { return from_bits_f32((u32)bits << 16); }
static inline u32 to_bits_f32(f32 x) { return BITCAST(f32, u32, x); }
static inline u16 to_bits_f16(f32 x) { return BITCAST(_Float16, u16, x); }
static inline u16 to_bits_bf16(f32 x) {
  u32 bits = to_bits_f32(x);
  return x != x ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// Each access remembers the allocation that it touched last, and looks up any other.
static i1 (*find_span)(ptr address, ptr* span);
#define CHECK(site, address, size)                                     \
  if (((address) < spans[site][0] || (address) + size > spans[site][1]) && \
      !(find_span(address, spans[site]) && (address) + size <= spans[site][1])) return 1;

// The race detector, or null. The kinds of access are those of races.cpp.
enum { LOAD, STORE, ATOMIC };
static void (*watch)(u32 program, ptr address, u32 size, u32 kind, i1 changes);
#define WATCH(kind, changes) \
  if (watch) watch(number, (ptr)cell, sizeof *cell, kind, changes);
#define WRITE(kind, bits)             \
  {                                   \
    __typeof__(*cell) written = bits; \
    WATCH(kind, *cell != written)     \
    *cell = written;                  \
  }
