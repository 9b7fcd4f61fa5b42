import type mysql from "mysql2"
import type { Run, Statement } from "../../session/Wire.js"
import type { Classify, Traits } from "../../sqltext/classify.js"
import { charsetOf, noteReset, whenNoCommand } from "../compat/internals.js"
import { RESET } from "../protocol/packets.js"
import type { OnReply, Pipeline } from "../protocol/Pipeline.js"
import type { Variables } from "./baseline.js"
import { type Repeat, repeat } from "./repeats.js"

/** The commands around the reset in one connection's cleaning. */
export interface CleaningCommands {
  /** A `minimal` cleaning has only what proxies understand, so the session is checked after it. */
  readonly kind: "full" | "minimal"
  /** These come before the reset, in the same write. */
  readonly before?: ReadonlyArray<Buffer>
  /** These take the place of `before` after a loan in which the server reported a change. */
  readonly beforeIfChanged?: ReadonlyArray<Buffer>
  /** These follow the reset. The last is the SET that restores the variables. */
  readonly restore: ReadonlyArray<Buffer>
  /** `restore` also sets the resource group. */
  readonly setsGroup?: boolean
}

/** The session as it was before any `onConnect`. */
export interface LoginState extends Pick<CleaningCommands, "restore" | "setsGroup"> {
  readonly variables: Variables
}

/** How a cleaning makes a set-up's temporary tables, locks and prepared statements again. */
export interface Rebuild {
  /** The repeats start from this state. */
  readonly login: LoginState
  /** These make and fill the tables whose definitions have been copied. */
  readonly copies: ReadonlyArray<Buffer>
  readonly repeats: ReadonlyArray<Repeat>
  /** These follow the repeats, and bring back the rows, role and variables with which the set-up ended. */
  readonly after: ReadonlyArray<Buffer>
}

const RESET_ALONE: CleaningCommands = { kind: "minimal", restore: [] }
const ignore = (): void => {}

/**
 * Knows whether a session needs cleaning, and cleans it: a reset, and then what brings back the set-up. Every loan that
 * ran a statement that is not proved needs one, because the server does not report all changes.
 */
export class Cleaner {
  /** `used` while the loan that has run a statement goes on, and `owed` from its end until a cleaning has succeeded. */
  private state: "clean" | "used" | "owed" = "clean"
  /** The loan has run something other than queries and data changes, and so may have changed the database or character set. */
  private ranUnusual = false
  /** The pipeline's `sessionChanges` at the last reset. */
  private changesAtReset = 0
  private commands = RESET_ALONE
  private rebuild: Rebuild | undefined = undefined
  private login: LoginState | undefined = undefined
  private charset = 0
  /** The database that the options name. A reset keeps whichever one the session is in. */
  readonly database: string | undefined

  constructor(
    private readonly client: mysql.Connection,
    private readonly pipeline: Pipeline,
    private readonly classify: Classify,
    /** Commands may be written ahead of the replies to earlier ones. */
    readonly canPipeline: boolean
  ) {
    this.database = client.config.database
  }

  get owed(): boolean {
    return this.state === "owed"
  }

  get used(): boolean {
    return this.state === "used"
  }

  get dirty(): boolean {
    return this.state !== "clean"
  }

  /** The whole cleaning fits in one write, and needs no check afterwards. */
  get isQuick(): boolean {
    return this.canPipeline && this.commands.kind === "full" && !this.ranUnusual && !this.rebuild
  }

  // What goes into a cleaning. keepSetUp.ts decides that.

  /** From now on a cleaning is the reset alone, and returns mysql2 to the character set that it has now. */
  forgetSetUp(): void {
    this.use(RESET_ALONE)
    this.charset = charsetOf(this.client)
  }

  use(commands: CleaningCommands, rebuild?: Rebuild): void {
    this.commands = commands
    this.rebuild = rebuild
  }

  /** How many times the cleaning at login has set the resource group. */
  get ownGroups(): number {
    return this.login?.setsGroup ? 1 : 0
  }

  /** Gives the state that it was first called with, which is the one before any `onConnect`. */
  rememberLogin(state: LoginState): LoginState {
    return (this.login ??= state)
  }

  // Whether a cleaning is owed.

  noteStatement({ statement, traits }: { readonly statement: Statement; readonly traits: Traits }): void {
    if (statement.internal) return
    this.noteUse()
    this.ranUnusual ||= !traits.ordinary
  }

  noteUse(): void {
    this.state = "used"
  }

  endLoan(): void {
    if (this.state === "used") this.state = "owed"
  }

  // Cleaning.

  /** Sends the reset, and the commands that come before it. */
  private sendReset(onReply: OnReply): void {
    const { pipeline, commands } = this
    const before = pipeline.sessionChanges > this.changesAtReset ? commands.beforeIfChanged : commands.before
    this.changesAtReset = pipeline.sessionChanges
    for (const bytes of before ?? []) pipeline.send(bytes, ignore)
    pipeline.send(RESET, (error) => {
      noteReset(this.client, this.charset)
      onReply(error)
    })
  }

  /** Sends the reset and `restore`: in one write if it can, and otherwise each after the reply to the last. */
  send(done: OnReply, restore = this.commands.restore): void {
    const { pipeline, canPipeline } = this
    let failure: Error | undefined
    let answered = 0
    const onReply: OnReply = (error) => {
      const next = restore[answered++]
      failure ??= error
      if (!next) {
        this.state = failure ? "owed" : "clean"
        if (!failure) this.ranUnusual = false
        done(failure)
      } else if (!canPipeline) whenNoCommand(this.client, () => pipeline.send(next, onReply))
    }
    pipeline.cork()
    this.sendReset(onReply)
    if (canPipeline) for (const bytes of restore) pipeline.send(bytes, onReply)
    pipeline.uncork()
  }

  /** `send` as a promise. */
  reset(restore?: ReadonlyArray<Buffer>): Promise<void> {
    return this.pipeline.roundTrip((onReply) => this.send(onReply, restore))
  }

  /** A whole cleaning, in as many round trips as it needs. Gives true if the database and role must be checked after it. */
  async clean(run: Run): Promise<boolean> {
    const { rebuild, classify } = this
    // That check is a SELECT, and so also overwrites FOUND_ROWS() where no command came before the reset to do it.
    const needsCheck = this.ranUnusual || this.commands.kind === "minimal" || !this.canPipeline
    await this.reset(rebuild?.login.restore)
    if (rebuild) {
      for (const bytes of rebuild.copies) await this.pipeline.ask(bytes)
      for (const each of rebuild.repeats) await repeat(each, { run, classify, variables: rebuild.login.variables })
      for (const bytes of rebuild.after) await this.pipeline.ask(bytes)
    }
    return needsCheck
  }
}
