// What a database pool brings to the sharing of packets: which statements are reads, and how a session carries them.
import type { Fiber } from "#effect"
import { Pace } from "../core/Pace.js"
import type { Packets } from "../pool/ConnectionKind.js"
import { redact } from "../sqltext/redact.js"
import type { Traits } from "../sqltext/classify.js"
import type { Syntax } from "../sqltext/tokens.js"
import type { LentConnection } from "./LentConnection.js"
import type { Session } from "./Session.js"
import { Job } from "./StatementQueue.js"
import type { Seat } from "./Wire.js"
import { currentSettings } from "./withSettings.js"

/** Kept with the traits of their texts, and so within the same bounds. */
export class Paces {
  private readonly known = new WeakMap<Traits, Pace | "seen" | "alone">()

  /** Looks at a text only when it comes again, so that those with their values written in cost nothing. */
  note(traits: Traits): Pace | undefined {
    const known = this.known.get(traits)
    if (typeof known === "object") return known
    if (known !== "alone") this.known.set(traits, !known ? "seen" : traits.mayTravel ? new Pace() : "alone")
    return this.of(traits)
  }

  of(traits: Traits): Pace | undefined {
    const known = this.known.get(traits)
    return typeof known === "object" ? known : undefined
  }
}

export const packetsOf = (syntax: Syntax): Packets<Session, LentConnection> => ({
  canCarry: ({ failure, busy, wire }) => !failure && !busy && wire.canCarry === true,
  carry: ({ session }, given, done) => {
    const seats = given as ReadonlyArray<Seat>
    for (const seat of seats) {
      seat.settings = seat.owner ? currentSettings.get(seat.owner as Fiber) : seat.read.statement.settings
    }
    const { text } = seats[0]!.read.statement
    session.submit(new Job({ text, seats, last: true }, (error) => done(error?.reason === "timeout")))
  },
  cancel: ({ session }) => session.interruptRunning(),
  describe: (read) => redact((read as Seat["read"]).statement.text, syntax)
})
