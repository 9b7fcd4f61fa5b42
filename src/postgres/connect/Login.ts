import { HEADER_LENGTH } from "../protocol/messages.js"
import { readParameterStatus, Reply } from "../protocol/replies.js"

export const UNBOUND = "channel_binding is require, but the server did not offer SCRAM with channel binding over TLS"

/** The kinds of Authentication message. */
const [SASL, SASL_CONTINUE, SASL_FINAL] = [10, 11, 12]

/** What the server says while pg logs in. */
export class Login {
  /** The settings that the server, or a pooler, has reported. */
  readonly settings: Record<string, string> = {}
  /** The body of BackendKeyData: the session's process id, and the secret with which to cancel its statements. */
  #key: Buffer = Buffer.alloc(8)
  private isProved = false

  constructor(private readonly requiresChannelBinding: boolean) {}

  get key(): Buffer {
    return this.#key
  }

  /** A pooler itself answers, which takes no SQL and keeps no session. */
  get isConsole(): boolean {
    return this.settings.server_version?.endsWith("/bouncer") === true
  }

  /**
   * pg uses channel binding where it is offered, and goes without where it is not. If it is required, this gives false
   * for the first message that shows a login without it, which is before pg has sent any password.
   */
  accepts(message: Buffer, isEncrypted: boolean): boolean {
    const type = message[0]
    if (type === Reply.backendKeyData) this.#key = Buffer.from(message.subarray(HEADER_LENGTH))
    if (type === Reply.parameterStatus) Object.assign(this.settings, Object.fromEntries([readParameterStatus(message)]))
    if (!this.requiresChannelBinding) return true
    if (type !== Reply.authentication) return type !== Reply.readyForQuery || this.isProved
    const kind = message.readInt32BE(HEADER_LENGTH)
    if (kind === SASL) return isEncrypted && message.includes("SCRAM-SHA-256-PLUS\0")
    // pg checks the server's proof, and fails the login if it is wrong.
    this.isProved ||= kind === SASL_FINAL
    return kind === SASL_CONTINUE || (this.isProved && (kind === SASL_FINAL || kind === 0))
  }
}
