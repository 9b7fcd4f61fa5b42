import { Effect } from "effect"
import { type Fiber, runningFiber } from "#effect"
import { UNNAMED } from "../../core/Lane.js"
import { PoolClosedError } from "../../pool/errors.js"
import { awaiting, refuseSoon } from "../../pool/fibers.js"
import type { RunningPool } from "../../pool/startPool.js"
import type { LentConnection } from "../LentConnection.js"
import type { Session } from "../Session.js"
import type { Wire } from "../Wire.js"
import { type Claim, OUTLIVED, Sandbox } from "./Sandbox.js"
import { insideSandbox, runningTests, type Test, testOf } from "./tests.js"

/** What `pool.sandbox()` gives. */
export interface OpenSandbox {
  /** Rolls everything back. It rejects if something could not be imitated or undone. */
  end(this: void): Promise<void>
}

/** The key of the sandbox that the whole pool is in. */
const ALL = {}

const WHICH_ONE =
  "Promise code has borrowed while several sandboxes are open, and the pool cannot tell which one it belongs to. " +
  "Run such tests one at a time."
const ALREADY_OPEN =
  "This pool is in a sandbox already. Await that one's end() first, and run these tests one at a time."

const testOfPromiseCode = (): Test | undefined =>
  testOf(runningFiber()) ?? (runningTests.size > 1 ? undefined : [...runningTests][0])

interface Opening<W extends Wire> {
  readonly sandbox: Promise<Sandbox<W>>
  readonly end: () => Promise<void>
}

/** The sandboxes on one pool. */
export class Sandboxes<W extends Wire> {
  /** Set while a sandbox asks for its real connection. */
  isClaiming = false
  /** `Pool.from` shares the pool, so a borrow with no fiber may come from inside an Effect's sandbox. */
  sharesWithPromises = false
  private open: Map<object, Opening<W>> | undefined = undefined

  constructor(private readonly pool: Pick<RunningPool<Session<W>, LentConnection<W>>, "take" | "settings">) {}

  covers(fiber: Fiber): boolean {
    return testOf(fiber) !== undefined || this.open?.has(ALL) === true
  }

  /** A session in the borrower's sandbox, if it is in one. */
  lend(fiber: Fiber | undefined): Promise<Session<W>> | undefined {
    const whole = this.open?.get(ALL)
    if (whole) return whole.sandbox.then((sandbox) => sandbox.lend())
    if (!fiber && (!this.sharesWithPromises || runningTests.size === 0)) return undefined
    const test = fiber ? testOf(fiber) : testOfPromiseCode()
    if (!test) return fiber ? undefined : this.refuse(WHICH_ONE)
    if (!runningTests.has(test)) return this.refuse(OUTLIVED)
    const { sandbox } = this.open?.get(test) ?? this.openFor(test)
    return sandbox.then((sandbox) => (runningTests.has(test) ? sandbox.lend() : this.refuse(OUTLIVED)))
  }

  /** Puts a borrow that a fiber makes for Promise code into the sandbox that such code is in. */
  forPromiseCode<A>(borrow: Effect.Effect<A, unknown>): Effect.Effect<A, unknown> {
    if (!this.sharesWithPromises || runningTests.size === 0 || this.open?.has(ALL)) return borrow
    const test = testOfPromiseCode()
    return test ? insideSandbox(borrow, test) : awaiting(() => this.refuse(WHICH_ONE))
  }

  private refuse(why: string): Promise<never> {
    const pool = this.pool.settings.name
    const error = new PoolClosedError({ pool, message: `Pool "${pool}" lends no connection. ${why}` })
    return new Promise((_, reject) => refuseSoon(reject, error))
  }

  private openFor(test: Test): Opening<W> {
    let giveUp: (() => void) | undefined
    const claim = (): Promise<Claim<W>> =>
      new Promise((resolve, reject) => {
        const leave = this.pool.take("usual", undefined, {
          site: undefined,
          lane: UNNAMED,
          tally: undefined,
          lent: (lent, end) => (
            (giveUp = undefined),
            resolve({ session: lent.session, release: () => end("failure") })
          ),
          refused: (error) => ((giveUp = undefined), reject(error)),
          batched: () => {}
        })
        giveUp = () => (leave(), void this.refuse(OUTLIVED).catch(reject))
      })
    const opening = this.begin(test, claim, () => giveUp?.())
    test.ends.push(opening.end)
    return opening
  }

  /** From this call on, every borrow is in the sandbox. */
  async openForAll(claim: () => Promise<Claim<W>>): Promise<OpenSandbox> {
    if (this.open?.has(ALL)) throw new Error(ALREADY_OPEN)
    const { sandbox, end } = this.begin(ALL, claim, () => {})
    if ((await sandbox).refusal) await end()
    return { end }
  }

  private begin(owner: object, claim: () => Promise<Claim<W>>, giveUp: () => void): Opening<W> {
    const open = (this.open ??= new Map<object, Opening<W>>())
    this.isClaiming = true
    const claimed = claim()
    this.isClaiming = false
    const sandbox = claimed.then((claim) => new Sandbox(claim, owner === ALL ? undefined : owner).open())
    const forget = (): void => {
      if (open.get(owner) === opening) open.delete(owner)
    }
    // Borrows go to the sandbox, and are refused there, until its rollback is done.
    const end = (): Promise<void> => (giveUp(), sandbox.then((it) => it.end().finally(forget), forget))
    const opening = { sandbox, end }
    open.set(owner, opening)
    // The next borrow tries again.
    sandbox.catch(forget)
    return opening
  }

  close(): Effect.Effect<unknown> {
    const all = [...(this.open?.values() ?? [])]
    return all.length === 0 ? Effect.void : Effect.promise(() => Promise.allSettled(all.map(({ end }) => end())))
  }
}
