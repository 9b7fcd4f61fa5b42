import type { Statement, WireContext } from "../../session/Wire.js"
import type { Traits } from "../../sqltext/classify.js"
import { words } from "../../sqltext/tokens.js"
import { FIRST_USER_ID } from "../proofs/catalog.js"
import { GuardSteps, type OnPassed } from "../proofs/GuardSteps.js"
import type { Due, Entry, Proof, Proofs } from "../proofs/Proofs.js"
import { haveSameTokens } from "../proofs/readCode.js"
import type { SchemaGuard } from "../proofs/SchemaGuard.js"
import type { Scope } from "../proofs/scope.js"
import { hasNull, parameterTypesOf } from "../protocol/messages.js"
import type { Step } from "../protocol/Request.js"
import type { Situation } from "./frame.js"
import type { Outgoing } from "./Outgoing.js"
import { PreparedRead } from "./PreparedRead.js"

/** More would cost more than a cleaning. */
const MOST_GUARDS = 8

const endVerbs = words("commit end rollback abort")
const controlVerbs = new Set([...endVerbs, ...words("begin start savepoint release")])

/** It runs no code, and what it sets ends with the transaction. */
const onlyControls = ({ text }: Statement, { single, verb }: Traits): boolean =>
  single && (controlVerbs.has(verb) || (verb === "set" && /^\s*set\s+transaction\s/i.test(text)))

/** A parameter that is given a domain's type would run that domain's checks. */
export const hasOnlyBuiltInTypes = (parse: Buffer): boolean => parameterTypesOf(parse).every((id) => id < FIRST_USER_ID)

/** How a statement is sent that cannot change the session. */
export interface Shortcut {
  /** None for transaction control. */
  readonly proof: Proof | undefined
  /** It goes just before the statement. */
  readonly check?: Step | undefined
  /** They follow it in its request. */
  readonly guards: ReadonlyArray<Step>
  /** Set if it runs as a prepared read. */
  readonly read: PreparedRead | undefined
}

const NO_GUARDS: ReadonlyArray<Step> = []

/** Follows a loan for as long as all its statements are proved, and has their guards run whenever a transaction ends. */
export class ProvedLoan {
  readonly steps: GuardSteps
  due: Due | undefined = undefined
  /** The guards of the open transaction's statements, the scope that those ran in, and when the first was sent. */
  private readonly unsent = new Set<SchemaGuard>()
  private scope: Scope | undefined = undefined
  private since = 0
  /** How many guards have been sent and have not passed for sure. After an error that stays above zero. */
  private unpassed = 0
  #hasDrawn = false
  /** No statement has shown a sign of changing the session, so the next one would parse in any other session too. */
  private isPlain = true

  constructor(
    readonly proofs: Proofs,
    private readonly context: WireContext
  ) {
    this.steps = new GuardSteps(context.now)
  }

  get hasDrawn(): boolean {
    return this.#hasDrawn
  }

  /** Where this statement's proof is kept, or will be. */
  entryOf({ statement, traits, parse }: Outgoing): Entry | undefined {
    const { serves, settings, text } = statement
    if (!traits.isQuery || !parse || !hasOnlyBuiltInTypes(parse)) return undefined
    const isTagged = serves !== undefined && serves.text !== text && haveSameTokens(text, serves.text)
    return this.proofs.entryOf(isTagged ? this.context.classify(serves.text) : traits, settings)
  }

  /** Counts a run that has succeeded. */
  ran({ traits, parse }: Outgoing, entry: Entry | undefined): void {
    if (entry && this.isPlain) {
      entry.runs++
      if (entry.isDue) this.due = { entry, parse: parse! }
    }
    if (!entry?.proof) this.isPlain &&= traits.plain && !traits.maySet
  }

  /** `undefined` if the session will need its cleaning after all. */
  shortcut(outgoing: Outgoing, entry: Entry | undefined, situation: Situation): Shortcut | undefined {
    const { statement, traits } = outgoing
    // An error, `ROLLBACK TO` or `AND CHAIN` lets go of locks with no guard, so a table could then change and change back unseen.
    const losesLocks =
      situation.transaction === "failed" || (endVerbs.has(traits.verb) && traits.transaction !== "ended")
    if (this.unpassed > 0 || losesLocks) return undefined
    if (onlyControls(statement, traits)) {
      // Outside a transaction, `readOnly` has to make the whole session read-only for it.
      if (statement.readOnly && situation.transaction === "none") return undefined
      return {
        proof: undefined,
        guards: traits.transaction === "ended" ? this.takeUnsent() : NO_GUARDS,
        read: undefined
      }
    }
    const proof = entry?.current
    if (!proof) return undefined
    const { guard } = proof
    if (situation.transaction === "none") {
      const shortcut = this.asPrepared(outgoing, proof)
      if (shortcut) return shortcut
    }
    if (!this.steps.hasRoomFor(guard.reporting)) return undefined
    this.#hasDrawn ||= proof.draws
    if (situation.transaction === "none")
      return { proof, guards: [this.reporting(guard, this.context.now())], read: undefined }
    if (this.unsent.size >= MOST_GUARDS || (this.unsent.size > 0 && this.scope?.key !== entry!.scope?.key))
      return undefined
    if (this.unsent.size === 0) this.since = this.context.now()
    this.unsent.add(guard)
    this.scope = entry!.scope
    // A function or cast that is new now may be gone again by the COMMIT.
    if (guard.watchesCode) this.unpassed++
    const check = guard.watchesCode ? this.steps.ofNames(guard, () => this.passed(true)) : undefined
    return { proof, check, guards: NO_GUARDS, read: undefined }
  }

  private asPrepared(outgoing: Outgoing, proof: Proof): Shortcut | undefined {
    const { statement, parse, bind } = outgoing
    // If the guard fails, the session is cleaned before the read runs again, and the loan would lose its `currval`.
    // And a plan for all values evaluates what a NULL would have spared.
    const prepared =
      proof.prepared &&
      bind &&
      !this.#hasDrawn &&
      !hasNull(bind) &&
      this.steps.preparedRead(proof.prepared, parse!, statement.settings)
    if (!prepared || !this.steps.hasRoomFor(proof.guard.failing)) return undefined
    this.unpassed++
    const guards = [this.steps.failing(proof.guard, true, this.passed)]
    return { proof, guards, read: new PreparedRead(prepared, bind, outgoing) }
  }

  private readonly passed: OnPassed = (isSure) => {
    if (isSure) this.unpassed--
  }

  private reporting(guard: SchemaGuard, since: number): Step {
    this.unpassed++
    return this.steps.reporting(guard, since, this.passed)
  }

  /** These follow the COMMIT, so that nothing they do can undo it. */
  private takeUnsent(): ReadonlyArray<Step> {
    if (this.unsent.size === 0) return NO_GUARDS
    const steps = [...this.unsent].map((guard) => this.reporting(guard, this.since))
    this.unsent.clear()
    return [...(this.scope ? [this.scope.apply] : []), ...steps].map((step) => ({ ...step, cleans: true }))
  }

  /** A read has failed, so its guard was skipped. These steps ask in its place. The session is cleaned whatever they find. */
  askAgain(guard: SchemaGuard, scope: Scope | undefined, onPassed: () => void): Array<Step> {
    const step = this.steps.reporting(guard, 0, onPassed)
    return scope ? [scope.apply, step] : [step]
  }

  /** The guards that have not passed no longer matter, since the session is being cleaned. */
  dismissGuards(): void {
    this.unpassed = 0
  }

  /** True if every guard has passed. */
  endLoan(): boolean {
    const isClean = this.unpassed === 0 && this.unsent.size === 0
    if (!isClean) this.unsent.clear()
    this.unpassed = 0
    this.#hasDrawn = false
    this.isPlain = true
    return isClean
  }
}
