//! Why an operation failed. Each kind is the gRPC status of the same name.

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
}

macro_rules! kinds {
    ($($kind:ident = $code:literal $constructor:ident),+ $(,)?) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum ErrorKind {
            $($kind = $code),+
        }

        impl Error {$(
            pub fn $constructor(message: impl Into<String>) -> Self {
                Self { kind: ErrorKind::$kind, message: message.into() }
            }
        )+}
    };
}

kinds! {
    InvalidArgument = 3 invalid_argument,
    NotFound = 5 not_found,
    AlreadyExists = 6 already_exists,
    FailedPrecondition = 9 failed_precondition,
    PermissionDenied = 7 permission_denied,
    Unauthenticated = 16 unauthenticated,
    ResourceExhausted = 8 resource_exhausted,
    Unavailable = 14 unavailable,
    Cancelled = 1 cancelled,
    Internal = 13 internal,
}

impl ErrorKind {
    /// The gRPC status code.
    pub fn to_code(self) -> i32 {
        self as i32
    }
}

impl Error {
    pub fn unknown_token() -> Self {
        Self::unauthenticated("the token matches no caller in the config")
    }

    pub fn shutting_down() -> Self {
        Self::unavailable("this coordinator is stopping, or no longer serves the team; try another")
    }
}
