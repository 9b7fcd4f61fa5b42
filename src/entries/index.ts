export * as ConnectionPool from "../ConnectionPool.js"
export * from "../pool/errors.js"
export * from "../session/QueryError.js"
