import { type DurationInput, runningFiber, toMillis } from "#effect"
import { property } from "../../diagnostics/words.js"
import { BadOption } from "../../options/rules.js"
import { runningTests, type Test, testOf } from "../sandbox/tests.js"

const names = ["conflict", "connection-lost", "commit-reply-lost", "down", "full"] as const

/**
 * - `conflict`: a transaction fails at its COMMIT, with a serialization failure or a deadlock.
 * - `connection-lost`: the connection drops as a statement is sent.
 * - `commit-reply-lost`: a COMMIT succeeds, and the connection drops before the reply.
 * - `down`: a borrow fails, because connects are refused.
 * - `full`: a borrow fails, because every connection is in use.
 * - `{ slow }`: a query takes this much longer on the server.
 */
export type Fault = (typeof names)[number] | { readonly slow: DurationInput }

/** Makes the pools that have it as their option `faults` fail. What is set inside an Effect sandbox strikes that one alone. */
export interface Faults {
  /** It strikes once, at its next occasion. */
  readonly next: (fault: Fault) => void
  /** It strikes at every occasion, until `clear`. */
  readonly always: (fault: Fault) => void
  readonly clear: () => void
}

export interface Planned {
  readonly kind: (typeof names)[number] | "slow"
  readonly millis: number
  readonly lasts: boolean
  /** The Effect sandbox inside which it was planned. */
  readonly test: Test | undefined
  /** It ends with the last of these. Code after an `await` has no fiber, and may be inside any sandbox that is open. */
  readonly until: ReadonlyArray<Test>
}

/** By the method `next`, since `layerConfig` copies plain objects. */
const lists = new WeakMap<object, FaultList>()

/** The faults that have yet to strike. */
export class FaultList {
  private planned: Array<Planned> = []

  static of(given: unknown): FaultList | undefined {
    const list = lists.get(property(given, "next") as object)
    if (list || given === undefined) return list
    throw new BadOption("faults", "is not one of Faults.make(). Import that from effect-connection-pool/testing.")
  }

  add(fault: Fault, lasts: boolean): void {
    const millis = typeof fault === "string" ? 0 : toMillis(property(fault, "slow"))
    const isKnown = typeof fault === "string" ? names.includes(fault) : millis! >= 0 && millis! < Infinity
    if (!isKnown)
      throw new TypeError(`${JSON.stringify(fault)} is no fault. Use ${names.join(", ")} or { slow: "200 millis" }.`)
    const kind = typeof fault === "string" ? fault : "slow"
    const fiber = runningFiber()
    const test = testOf(fiber)
    this.planned.push({ kind, millis: millis!, lasts, test, until: test ? [test] : fiber ? [] : [...runningTests] })
  }

  /** Inside an Effect sandbox it leaves the faults of the others alone. */
  clear(): void {
    const own = testOf(runningFiber())
    this.planned = own ? this.planned.filter(({ test }) => test && test !== own) : []
  }

  /** The earliest of these kinds. It is used up, unless it lasts. */
  take(test: object | undefined, ...kinds: ReadonlyArray<Planned["kind"]>): Planned | undefined {
    const found = this.due(test).find(({ kind }) => kinds.includes(kind))
    if (found && !found.lasts) this.planned.splice(this.planned.indexOf(found), 1)
    return found
  }

  /** It is down for longer than one borrow, so the connections that are out are gone too. */
  isDown(test: object | undefined): boolean {
    return this.due(test).some(({ kind, lasts }) => kind === "down" && lasts)
  }

  private due(test: object | undefined): Array<Planned> {
    this.planned = this.planned.filter(({ until }) => until.length === 0 || until.some((it) => runningTests.has(it)))
    return this.planned.filter((fault) => (fault.test ?? test) === test)
  }
}

export const Faults = {
  /** @example const TestDb = PgSql.layer({ faults: Faults.make() }) */
  make: (): Faults => {
    const list = new FaultList()
    const faults: Faults = {
      next: (fault) => list.add(fault, false),
      always: (fault) => list.add(fault, true),
      clear: () => list.clear()
    }
    lists.set(faults.next, list)
    return faults
  }
}
