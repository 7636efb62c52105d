// RUN: nnopt %s | nnopt - | filecheck %s
// RUN: nnopt %s -p apply-schedules | filecheck %s --check-prefix=SCHEDULED

// Each row follows a chain of links to its end, once for each of three tables.
loop.kernel @follow(%links: ui8[3, 256], %out: ui8[40])
    schedule [split(row, 8, block, member), innermost(member), unroll(member)] {
  loop.for [row < 40, table < 3 ordered] {
    %first = loop.load %out[row]
    %last = loop.iterate 20 times %at = %first {
      %wide = loop.compute cast %at : i64
      %place = loop.check %wide < 256
      %next = loop.load %links[table, %place]
      %moving = loop.compute lt %next, %at : i1
      loop.advance %next while %moving
    }
    loop.store %last, %out[row]
  }
}
loop.program @main(%links: ui8[3, 256], %y: ui8[40]) inputs ["links"] outputs ["y"] {
  loop.call @follow(%links, %y)
}

// CHECK:      %last = loop.iterate 20 times %at = %first {
// CHECK:        loop.advance %next while %moving
// CHECK-NEXT: }

// The rows of a block take each ordered step together.
// SCHEDULED: loop.for [block < 5, table < 3 ordered, member < 8 unroll]
